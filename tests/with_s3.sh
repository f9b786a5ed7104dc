#!/bin/bash
# Runs a command beside a SeaweedFS S3 server on loopback: tests/with_s3.sh WEED_BINARY COMMAND...
set -euo pipefail
weed=$1
shift
folder=$(mktemp -d)
port=$((18000 + RANDOM % 400 * 4))
echo '{"identities": [{"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}],
  "actions": ["Admin", "Read", "Write", "List"]}]}' > "$folder/s3.json"
(cd "$folder" && exec "$weed" server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.port=$port \
    -master.telemetry=false -master.volumeSizeLimitMB=16 -volume.port=$((port + 1)) -volume.max=200 \
    -filer.port=$((port + 2)) -s3 -s3.port=$((port + 3)) -s3.port.iceberg=0 -s3.config=s3.json) > "$folder/log" 2>&1 &
server=$!
trap 'kill -9 $server; rm -rf "$folder"' EXIT
for _ in $(seq 240); do
    if (exec 3<> "/dev/tcp/127.0.0.1/$((port + 3))") 2> /dev/null; then
        DALICLIP_TEST_S3=http://127.0.0.1:$((port + 3)) "$@"
        exit
    fi
    sleep 0.5
done
cat "$folder/log" >&2
exit 1
