#!/usr/bin/env bash
# Create the namespace and its secrets. Existing random secrets are not changed.
#   k8s/make-secrets.sh cpu        Generates random keys for the overlay's S3 server.
#   k8s/make-secrets.sh gpu        Stores your bucket's keys from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
#                                  the optional AWS_SESSION_TOKEN. They replace any existing keys.
#   k8s/make-secrets.sh gpu-role   Stores no S3 keys.
set -euo pipefail

generate_random_hex() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

# The values are passed through a pipe, so that they do not appear in the process list.
create_secret() {
  local name=$1
  shift
  if [ -z "$(kubectl -n segcore get secret "$name" --ignore-not-found -o name)" ]; then
    printf '%s\n' "$@" | kubectl -n segcore create secret generic "$name" --from-env-file=/dev/stdin
  fi
}

case "${1:-}" in
  cpu) keys=(AWS_ACCESS_KEY_ID=segcore "AWS_SECRET_ACCESS_KEY=$(generate_random_hex)") ;;
  gpu)
    keys=("AWS_ACCESS_KEY_ID=${AWS_ACCESS_KEY_ID:?}" "AWS_SECRET_ACCESS_KEY=${AWS_SECRET_ACCESS_KEY:?}")
    [ -z "${AWS_SESSION_TOKEN:-}" ] || keys+=("AWS_SESSION_TOKEN=$AWS_SESSION_TOKEN")
    ;;
  gpu-role) ;;
  *) echo "Usage: $0 cpu | gpu | gpu-role" >&2; exit 2 ;;
esac

kubectl apply -f "$(dirname "$0")/base/namespace.yaml" -n segcore
create_secret mlflow "admin-password=$(generate_random_hex)" "database-password=$(generate_random_hex)" "session-key=$(generate_random_hex)"
create_secret ray-token "auth_token=$(generate_random_hex)"
[ "$1" != gpu ] || kubectl -n segcore delete secret s3 --ignore-not-found
[ "$1" = gpu-role ] || create_secret s3 "${keys[@]}"
