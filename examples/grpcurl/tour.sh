#!/usr/bin/env bash
# A tour of tensorsession from a shell, with no .proto file: the server describes itself. See ../README.md.
set -euo pipefail

target=${1:-localhost:8470}
options=(-plaintext -emit-defaults)
# shellcheck disable=SC2016 # grpcurl expands it, which keeps the token off the command line
[ -z "${TENSORSESSION_TOKEN:-}" ] || options+=(-expand-headers -H 'authorization: Bearer ${TENSORSESSION_TOKEN}')

call() { grpcurl "${options[@]}" -d @ "$target" "tensorsession.v1.SessionService/$1"; }

# The server infers the types. If this script dies, the lease ends its session.
id=$(call CreateSession <<JSON | jq .session_id
{"lease": "60s", "graph": {"node": [
  {"name": "x", "op": "Placeholder"},
  {"name": "w", "op": "Placeholder"},
  {"name": "y", "op": "MatMul", "input": ["x", "w"]}
]}}
JSON
)

# Keep w on the server, and feed it by its handle.
matrix='"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 2}, {"size": 2}]}'
handle=$(call PutTensor <<<"{\"session_id\": $id, \"tensor\": {$matrix, \"float_val\": [5, 6, 7, 8]}}" | jq .handle)
result=$(call Run <<JSON
{"session_id": $id, "fetches": ["y"], "trace": true, "feeds": [
  {"name": "x", "tensor": {$matrix, "float_val": [1, 2, 3, 4]}},
  {"name": "w", "tensor": {"handle": $handle}}
]}
JSON
)
y=$(jq '.outputs[0]' <<<"$result")
echo "y: [$(jq -r .tensor_content <<<"$y" | base64 -d | od -An -v -t f4 | xargs)]"
call DeleteSessionTensor <<<"{\"session_id\": $id, \"handle\": $handle}" >/dev/null

# The metadata is a serialized RunMetadata, whose schema reflection gives too.
schema=$(mktemp)
trap 'rm -f "$schema"' EXIT
grpcurl "${options[@]}" -protoset-out "$schema" "$target" describe tensorsession.v1.RunMetadata >/dev/null
jq -r .metadata <<<"$result" | base64 -d | protoc --descriptor_set_in="$schema" --decode=tensorsession.v1.RunMetadata |
  sed -n 's/ *timeline_label: "\(.*\)"/ran: \1/p'

steps=$(call TensorArrayCreate <<<"{\"session_id\": $id, \"dtype\": \"DT_FLOAT\", \"size\": 1}" | jq .tensor_array)
call TensorArrayWrite <<<"{\"session_id\": $id, \"tensor_array\": $steps, \"index\": 0, \"value\": $y}" >/dev/null
call TensorArrayClose <<<"{\"session_id\": $id, \"tensor_array\": $steps}" >/dev/null
call GetStats <<<"{\"session_id\": $id}" | jq -r '"bytes left: " + .session.held_bytes'
call CloseSession <<<"{\"session_id\": $id}" >/dev/null

# Shared maps need no session. With no key in the item, the server chooses one.
for name in results scratch; do
  call MapPut >/dev/null <<JSON
{"map": {"shared_name": "$name"}, "item": {"fields": [{"name": "y", "tensor": $y}]}}
JSON
done
call MapClear <<<'{"map": {"shared_name": "scratch"}}' | jq -r '"items cleared: " + .dropped_items'
