from tensorsession_server.cli import main

main(prog_name="tensorsession")
