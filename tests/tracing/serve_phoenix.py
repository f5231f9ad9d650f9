"""Runs `phoenix serve` in Phoenix's environment, with its gRPC port bound to loopback only."""

import sys

from grpc.aio._server import Server

add_insecure_port = Server.add_insecure_port
Server.add_insecure_port = lambda server, address: add_insecure_port(
    server, address.replace("[::]", "127.0.0.1")
)

if __name__ == "__main__":
    from phoenix.server.main import main

    sys.argv[1:] = ["serve"]
    main()
