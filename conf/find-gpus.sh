#!/bin/sh
# Spark's GPU discovery script. Prints CUDA's indexes of the GPUs, as {"name": "gpu", "addresses": ["0", "1"]}.
set -euf

indexes=$(nvidia-smi --query-gpu=index --format=csv,noheader) || {
    echo "find-gpus.sh: nvidia-smi failed on $(uname -n). Is NVIDIA's driver there? $indexes" >&2
    exit 1
}
# nvidia-smi ignores this variable. CUDA numbers the GPUs in it from 0, and stops at the first entry that names none.
if [ "${CUDA_VISIBLE_DEVICES+set}" ]; then
    indexes='' place=0
    for device in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do
        case $device in
        [0-9]* | GPU-* | MIG-*) indexes="$indexes $place" place=$((place + 1)) ;;
        *) break ;;
        esac
    done
fi
addresses=
for index in $indexes; do
    addresses="${addresses:+$addresses, }\"$index\""
done
printf '{"name": "gpu", "addresses": [%s]}\n' "$addresses"
