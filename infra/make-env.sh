#!/bin/sh
# Writes the .env that compose.yaml reads, with fresh secrets. Git ignores it.
set -eu

if [ ! -f "${1:-}/params.yaml" ]; then
    echo "usage: make-env.sh WORKSPACE [FILE]    WORKSPACE is a folder made by \`reeltune init\`" >&2
    exit 2
fi
file=${2:-$(dirname "$0")/.env}
if [ -e "$file" ]; then
    echo "$file exists, and the servers' data may depend on its secrets. Edit it instead." >&2
    exit 2
fi

umask 077
{
    echo "WORKSPACE='$(cd "$1" && pwd)'"
    echo "WORKER_USER=$(id -u):$(id -g)"
    for name in POSTGRES_PASSWORD S3_SECRET MLFLOW_PASSWORD MLFLOW_SECRET_KEY PREFECT_PASSWORD; do
        echo "$name=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
    done
} >"$file"
echo "Wrote $file"
