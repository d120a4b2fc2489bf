"""The training loop. The same code runs on a single device and on each worker of a distributed run."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import cache, partial

import torch
from torch import Tensor, nn

from segcore import models
from segcore.data.dataset import Dataset
from segcore.data.sampler import derive_dropout_seed
from segcore.errors import DivergenceError, SegcoreError
from segcore.inference.segmenter import Segmenter
from segcore.models.base import CachedEncoderModel, EncoderFeatures, SegmentationModel
from segcore.runs import checkpoint_format
from segcore.runs.lease import Lease
from segcore.runs.run import RunResult
from segcore.runtime import cuda_graph, memory
from segcore.runtime.device import DTYPES, activate_device, create_autocast, select_precision
from segcore.training.capture import StepRunner
from segcore.training.checkpoints import CheckpointManager, load_resume_state
from segcore.training.compilation import CompilationError, Compiler, disable_compilation
from segcore.training.crop_features import get_max_window_size
from segcore.training.dataloader import Batch, BatchLoader
from segcore.training.device_features import DeviceFeatureCache
from segcore.training.distributed import ProcessGroup
from segcore.training.error_classification import translate_user_errors
from segcore.training.feature_cache import FeatureCache
from segcore.training.history import Reporter, TrainingHistory
from segcore.training.interruption import StopCondition
from segcore.training.job import Job
from segcore.training.losses import CustomLoss
from segcore.training.optimizers import OptimizerContainer
from segcore.training.thread_count import ThreadCountController
from segcore.training.validation import ConfusionMatrix, Validator

MIN_LOGIT_GRADIENT = 1e-20  # On a CPU, smaller gradients of the logits are flushed to zero.


def fit(job: Job, lease: Lease, device: torch.device, reporter: Reporter) -> None:
    """Train ``job`` from its latest checkpoint to its last step, and write the result to the run's directory.

    Every worker of the run calls this. A run that diverges returns normally, with the status ``diverged``.

    Raises:
        Interrupted: If ``reporter`` requests a stop. A checkpoint is saved first.
        DatasetReadError: If the dataset can no longer be read. A checkpoint is saved first.
        UserError: If a setting causes a failure, such as running out of memory.
    """
    lease.check_ownership()
    run_with_compile_fallback(job, lambda job: Trainer(job, lease, device, reporter).run())
    memory.release_gpu_memory(device)


def run_with_compile_fallback(job: Job, function: Callable[[Job], None]) -> None:
    """Call ``function``, and call it again without compilation if an automatic compilation fails."""
    try:
        with translate_user_errors(job.config):
            return function(job)
    except CompilationError as error:
        if torch.distributed.is_initialized():  # The other workers are blocked in this step, so all must restart.
            raise
        job = disable_compilation(job, error)
    run_with_compile_fallback(job, function)


class Trainer:
    """One worker's training state, restored from the run's latest checkpoint. ``run`` trains to the last step.

    Args:
        job: The run to train.
        lease: The lock on the run's directory, which is checked before each write.
        device: This worker's device.
        reporter: The receiver of metrics, and the source of stop requests.
    """

    def __init__(self, job: Job, lease: Lease, device: torch.device, reporter: Reporter) -> None:
        activate_device(device)
        memory.disable_malloc_trimming()
        memory.reset_peak_memory(device)
        self.config = job.config
        self.schedule = job.schedule
        self.device = device
        self.group = ProcessGroup()
        self.stop_condition = StopCondition(reporter)
        state, checkpoint_tensors = load_resume_state(job.run, verbose=self.group.is_rank_zero)

        precision = select_precision(self.config.precision, device)
        network = self._build_network(job, checkpoint_tensors)
        self.segmenter = Segmenter(job.spec, network, precision).to(device).train()
        self.optimizers = self._build_optimizers(network, checkpoint_tensors)
        self.ddp_network = self.group.wrap_ddp(network, device)
        self.criterion = job.build_loss(device)
        # Above 1, the loss compares coarse logits with one label per block, which skips the final upsampling.
        self.label_stride = 1 if job.custom_loss else network.label_stride

        self.compiler = Compiler(self._compute_loss, network, self.schedule, self.group, job.has_compile_failed)
        self.runner = self._build_step_runner(job, network)
        self.timer = cuda_graph.StepTimer(device)
        self.thread_controller = ThreadCountController(enabled=device.type == "cpu" and not self.config.compile)

        dataset = Dataset(job.data_path, job.manifest, self.config.cache_gb, job.spec.resize_spec)
        self.features = self._build_feature_cache(job, network, dataset)
        self.loader = self._build_loader(job, network, dataset)

        self.validator = Validator(self.config, self.segmenter, self.loader, self.group, self.stop_condition)
        self.history = TrainingHistory(job, state, self.group, device, reporter)
        self.checkpoint_manager = CheckpointManager(
            job, lease, state, self.history, self.segmenter, self.optimizers, self.group
        )

    def _build_network(self, job: Job, checkpoint_tensors: dict[str, Tensor]) -> SegmentationModel:
        network = job.create_network(is_resuming=bool(checkpoint_tensors))
        self.group.convert_sync_batchnorm(network, self.config, self.device)
        if checkpoint_tensors:
            network.load_state_dict(checkpoint_format.filter_by_prefix("model.", checkpoint_tensors))
        return network

    def _build_optimizers(
        self, network: SegmentationModel, checkpoint_tensors: dict[str, Tensor]
    ) -> OptimizerContainer:
        optimizers = OptimizerContainer(
            network, self.config, self.device, self.segmenter.precision, capturable=self._should_capture()
        )
        optimizers.load_state_dict(checkpoint_format.filter_by_prefix("optimizer.", checkpoint_tensors))
        return optimizers

    def _build_step_runner(self, job: Job, network: SegmentationModel) -> StepRunner:
        modules: list[nn.Module] = [network]
        if isinstance(self.criterion, CustomLoss) and isinstance(self.criterion.function, nn.Module):
            modules.append(self.criterion.function)
        return StepRunner(
            self._run_optimization_step,
            modules,
            self.optimizers,
            self.device,
            should_capture=self._should_capture(),
            has_custom_code=bool(job.custom_loss) or self.config.model not in models.MODELS,
        )

    def _should_capture(self) -> bool:
        return self.config.cuda_graph and self.group.world_size == 1 and cuda_graph.supports_graphs(self.device)

    def _build_feature_cache(
        self, job: Job, network: SegmentationModel, dataset: Dataset
    ) -> FeatureCache | DeviceFeatureCache | None:
        """Return the cache of whole frames' encoder features, or None if each step encodes its own crops."""
        if not (isinstance(network, CachedEncoderModel) and self.config.features == "frames"):
            return None
        if not cuda_graph.supports_graphs(self.device):
            feature_cache = FeatureCache(self.segmenter, dataset)
            network.cached_encode = feature_cache  # Validation reads its features from the cache too.
            return feature_cache
        # A GPU caches only the train split: it encodes the val frames faster than it could read their features.
        gpu_fraction = job.gpu_fraction or self.config.gpus or 1
        device_cache = DeviceFeatureCache.create_if_fits(
            self.segmenter, dataset.get_split("train"), _get_frame_sizes(job), gpu_fraction
        )
        return device_cache or FeatureCache(self.segmenter, dataset, splits=["train"])

    def _build_loader(self, job: Job, network: SegmentationModel, dataset: Dataset) -> BatchLoader:
        get_window_size = None
        if self.features is not None and cuda_graph.supports_graphs(self.device):
            # A CUDA graph has fixed input shapes, so every feature window is padded to the largest possible size.
            assert isinstance(network, CachedEncoderModel)
            frame_sizes = list(set(_get_frame_sizes(job)))
            get_window_size = cache(partial(get_max_window_size, network, frame_sizes, augment=self.config.augment))
        return BatchLoader(
            dataset,
            self.schedule,
            job.spec.mean,
            self.group,
            self.device,
            feature_cache=self.features,
            custom_augmentation=job.custom_code.get("augment.function"),
            get_window_size=get_window_size,
        )

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self.history.current.step

    def run(self) -> None:
        """Train to the last step, and write the run's result. ``fit`` lists the errors."""
        try:
            self._train()
            self.runner.release_graph()
            result = RunResult(status="finished", train_matrix=self._score_train_split())
            self.checkpoint_manager.finish(result, self.loader.dataset.get_split("val"))
        except DivergenceError as error:
            self.checkpoint_manager.abort(RunResult(status="diverged", message=str(error)))
        finally:
            self.thread_controller.restore()
            self.checkpoint_manager.wait()

    def encode_frames(self) -> bool:
        """Fill the feature cache, if the run has one. Return False if a stop request interrupted that."""
        if self.features is None or self.step >= self.schedule.steps:
            return True

        def should_stop() -> bool:
            self.thread_controller.update()
            return self.stop_condition.is_requested()

        with self.stop_condition.capture_read_error():
            self.features.fill(should_stop, show_progress=self.group.is_rank_zero)
        self.history.update_timers(is_step_time=False)
        (is_interrupted,) = self.group.all_reduce_any(self.stop_condition.is_requested())
        return not is_interrupted

    def _train(self) -> None:
        if not self.encode_frames():
            self.checkpoint_manager.save()
            raise self._make_stop_error()
        with closing(self.loader.iter_batches(self.step)) as batches:
            while True:
                batch = None
                with self.stop_condition.capture_read_error():
                    batch = next(batches, None)
                self.history.update_timers(is_step_time=True)
                self.run_step_hooks()
                if batch is None:
                    return
                self.train_step(batch)

    def train_step(self, batch: Batch) -> None:
        """Run one step. It waits for the GPU's result only if it logs, captures a graph, or synchronizes BatchNorm."""
        if not self.segmenter.training:
            self.segmenter.train()
        torch.backends.cudnn.benchmark = True  # The crop size rarely changes, so benchmarking the kernels saves time.
        self.thread_controller.update()
        if self.compiler.update(self.step, self.timer.durations):
            self.runner.release_graph()
        with self.timer.time_step():
            self.optimizers.set_lr_factor(self.schedule.get_lr_factor(self.step))
            batch = batch.to(self.device).subsample_labels(self.label_stride, self.step)
            loss = self.runner(batch, derive_dropout_seed(self.config.seed, self.step, self.group.rank))
        self.history.add_step(loss)

    def _run_optimization_step(self, batch: Batch) -> Tensor:
        """Run the forward pass, the backward pass and the optimizers, and return the loss.

        A CUDA graph replays this method, so every value that varies between steps must reach it in a tensor.
        """
        batch = batch._replace(masks=batch.masks.long())
        if batch.features and isinstance(self.features, DeviceFeatureCache):
            maps = nn.functional.embedding(batch.features.maps, self.features.table)
            batch = batch._replace(features=EncoderFeatures(maps, batch.features.crop_to_map))
        normalizers = self.group.all_reduce_sum(self.criterion.compute_normalizers(batch.masks))

        no_sync = getattr(self.ddp_network, "no_sync", nullcontext)
        losses = []
        for index, micro_batch in enumerate(batch.split(self.config.accumulate)):
            is_last = index == self.config.accumulate - 1
            sync_context = nullcontext() if is_last else no_sync()
            with sync_context, self.compiler.wrap_errors():
                loss = self.compiler(micro_batch, normalizers)
                # DDP averages the workers' gradients, but their losses are terms of a sum.
                self.optimizers.backward(loss * self.group.world_size)
            losses.append(loss.detach())
        self.optimizers.step()
        return torch.stack(losses).sum()

    def _compute_loss(self, batch: Batch, normalizers: Tensor) -> Tensor:
        network_kwargs: dict[str, object] = {}  # Most networks accept only the images.
        if batch.features:
            dtype = torch.float32 if batch.features.maps.is_cpu else DTYPES[self.segmenter.precision]
            network_kwargs["features"] = EncoderFeatures(batch.features.maps.to(dtype), batch.features.crop_to_map)
        if self.label_stride > 1:
            network_kwargs["coarse"] = True
        with create_autocast(self.device, self.segmenter.precision):
            logits = self.ddp_network(self.segmenter.normalize(batch.images), **network_kwargs)
        if logits.is_cpu and logits.requires_grad and not torch.compiler.is_compiling():
            # A confident pixel's gradient would become subnormal numbers, on which a CPU is many times slower.
            logits.register_hook(partial(nn.functional.hardshrink, lambd=MIN_LOGIT_GRADIENT))
        return self.criterion(logits, batch.masks, normalizers)

    def run_step_hooks(self) -> None:
        """Validate, save and stop, if each is due. This also precedes the first step, when a validation may be due."""
        confusion_matrix = None
        if self.schedule.should_validate(self.step) and not self.history.current.is_validated:
            confusion_matrix = self._validate()
        if confusion_matrix:
            self.history.add_validation(confusion_matrix)
        should_stop, is_save_due = self.group.all_reduce_any(
            self.stop_condition.is_requested(), self.checkpoint_manager.is_save_due()
        )
        if confusion_matrix or should_stop or is_save_due:
            self.checkpoint_manager.save()
        if confusion_matrix:  # This follows the save, so that a trial which is stopped for its score has a checkpoint.
            self.history.report_latest()
        self.history.update_timers(is_step_time=False)
        is_complete = self.step == self.schedule.steps and self.history.current.is_validated
        if should_stop and not is_complete:
            raise self._make_stop_error()

    def _validate(self) -> ConfusionMatrix | None:
        try:
            return self.validator.validate(self.step)
        except torch.OutOfMemoryError:
            if not self.runner.is_captured:
                raise
        self.runner.release_graph()  # Validation cannot reuse the memory that the graph holds.
        return self.validator.validate(self.step)

    def _score_train_split(self) -> ConfusionMatrix | None:
        if not self.config.score_train:
            return None
        confusion_matrix = self.validator.score_split("train")
        if not confusion_matrix:
            raise self._make_stop_error()
        return confusion_matrix

    def _make_stop_error(self) -> SegcoreError:
        return self.stop_condition.make_error(self.step, str(self.config.name))


def _get_frame_sizes(job: Job) -> list[tuple[int, int]]:
    """Return the height and width of the training images, after ``resize`` or ``shrink``."""
    return [job.spec.resize_spec.get_output_size(shape) for shape in job.manifest.get_split("train").shapes]
