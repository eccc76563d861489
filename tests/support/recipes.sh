# shellcheck shell=bash
# What lets the manual's commands run one after another, in a network of their own, with no Docker engine.
set -eo pipefail

start_server() {
  stop_server
  : >announcement
  env "$@" --json >announcement &
  server=$!
  until [ -s announcement ]; do
    kill -0 "$server" || { server=; return 1; }
    sleep 0.05
  done
}

stop_server() {
  [ -z "$server" ] || { kill "$server" && wait "$server"; }
  server=
}
trap stop_server EXIT

# `serve` would never return, so it is started, and must then stop cleanly.
tensorsession() {
  if [ "$1" = serve ]; then
    start_server tensorsession "$@"
    stop_server
  else
    command tensorsession "$@"
  fi
}

# `run` starts the server with the image's variables, which the file image.env has, and with those of the command.
docker() {
  local variables
  case "$1" in
    build) test -f "$CHECKOUT/$3" ;;
    exec) "${@:3}" ;;
    run)
      mapfile -t variables <image.env
      while shift; do [ "$1" != -e ] || variables+=("$2"); done
      start_server "${variables[@]}" tensorsession serve
      ;;
    *) return 1 ;;
  esac
}
