# Trains on synthetic street scenes in one or two minutes on two CPU cores.
data: demo
model: dssc-unet-small
steps: 500
