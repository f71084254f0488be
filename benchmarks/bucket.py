"""An emulator of a bucket on loopback, with a delay for each request and a bandwidth for each
connection. It counts what it is asked. The tests use it too."""

import functools
import http.server
import os
import pathlib
import re
import socket
import subprocess
import sys
import threading
import time
from typing import Any

# A network of its own, with loopback alone, makes sure that no client goes elsewhere.
_ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_beside_emulator(
    module: str, *arguments: str, folder: pathlib.Path, timeout: float | None = None
) -> None:
    """Runs a module that starts an `Emulator`. The clients read its address when imported."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(pathlib.Path(__file__).parents[1]),
        "HOME": str(folder),  # So that no credentials are found.
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{address}"),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        "NO_GCE_CHECK": "true",
        "GOOGLE_CLOUD_PROJECT": "test",
        "GCSFS_DEFAULT_TOKEN": "anon",
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
    }
    command = [*_ISOLATED, sys.executable, "-m", module, *arguments]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=timeout)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024  # Clients stall on the default of 5.

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A client may drop a request.
            super().handle_error(request, client_address)


class Emulator:
    """Serves `gs://bucket` from memory, through gcp-storage-emulator's handlers.

    Attributes:
        delay: Seconds before each answer.
        bandwidth: Bytes a second on each connection, or None for no limit.
        requests: How many have come since `reset`.
        most_in_flight: The most that were unanswered at once.
        refusal: A status and a message to answer every request with, or None.
    """

    def __init__(self) -> None:
        from gcp_storage_emulator import server
        from gcp_storage_emulator.handlers import buckets
        from gcp_storage_emulator.storage import Storage

        self.delay = 0.0
        self.refusal: tuple[int, str] | None = None
        self.bandwidth: float | None = None
        self.reset()
        self._in_flight = 0
        self._counting = threading.Lock()
        self._storage = Storage(use_memory_fs=True)
        self._storage._write_config_to_file = lambda: None  # Or each change dumps every name.
        buckets.create_bucket("bucket", self._storage)
        self._contents: dict[str, tuple[str, memoryview]] = {}
        self._handling = threading.Lock()  # The handlers were written for one thread.
        emulator = self

        class Handler(server.RequestHandler):
            protocol_version = "HTTP/1.1"  # Keeps connections open, as the real service does.
            disable_nagle_algorithm = True

            def answer(self) -> None:
                emulator._answer(self, server)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        host, port = os.environ["GCE_METADATA_HOST"].split(":")
        self._server = _Server((host, int(port)), functools.partial(Handler, self._storage))

    def __enter__(self) -> "Emulator":
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()

    def reset(self) -> None:
        self.requests = 0
        self.most_in_flight = 0

    def upload(self, folder: str | pathlib.Path) -> None:
        """Copies a folder, given by a relative path, to that path in the bucket."""
        import gcsfs

        bucket = gcsfs.GCSFileSystem(skip_instance_cache=True)
        for file in filter(os.path.isfile, pathlib.Path(folder).rglob("*")):
            bucket.put_file(str(file), f"bucket/{file}")

    def objects(self) -> dict[str, bytes]:
        """All that the bucket holds, with no request."""
        with self._handling:
            names = list(self._storage.objects.get("bucket", {}))
            return {name: self._storage.get_file("bucket", name) for name in names}

    def _answer(self, handler: Any, server: Any) -> None:
        with self._counting:
            self.requests += 1
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        try:
            request = server.Request(handler, handler.command)
            response = server.Response(handler)
            received = int(handler.headers.get("Content-Length", 0))
            self._route(request, response, server)
            size = received + len(response._content)
            time.sleep(self.delay + (size / self.bandwidth if self.bandwidth else 0))
        finally:
            with self._counting:
                self._in_flight -= 1
        response.close()

    def _route(self, request: Any, response: Any, server: Any) -> None:
        body = request.data  # Read it all, so that the connection can be used again.
        if self.refusal is not None:
            return _refuse(response, *self.refusal)
        for pattern, handlers in server.HANDLERS:
            match = re.fullmatch(pattern, request.path)
            if match and request.method in handlers:
                request.set_match(match)
                with self._handling:
                    if self._is_download(request):
                        return self._download(request, response)
                    if self._fails_its_condition(request, body):
                        return _refuse(response, 412, "It has another generation.")
                    return handlers[request.method](request, response, self._storage)
        response.status = http.HTTPStatus.NOT_FOUND

    def _details(self, name: str) -> dict[str, Any] | None:
        return self._storage.objects.get("bucket", {}).get(name)

    def _is_download(self, request: Any) -> bool:
        return request.method == "GET" and request.query.get("alt") == ["media"]

    def _fails_its_condition(self, request: Any, body: Any) -> bool:
        """The emulator's own handlers ignore `ifGenerationMatch`, where 0 means no object."""
        (wanted,) = request.query.get("ifGenerationMatch", [None])
        if wanted is None:
            return False
        name = request.params.get("dest_object_id") or request.params.get("object_id")
        name = name or request.query.get("name", [None])[0] or body["meta"]["name"]
        return (self._details(name) or {}).get("generation", "0") != wanted

    def _download(self, request: Any, response: Any) -> None:
        """The emulator's own ignores the generation, and copies the object for every range."""
        name = request.params["object_id"]
        generation = (self._details(name) or {}).get("generation")
        if generation is None or request.query.get("generation", [generation]) != [generation]:
            response.status = http.HTTPStatus.NOT_FOUND
            return
        if self._contents.get(name, ("",))[0] != generation:
            self._contents[name] = generation, memoryview(self._storage.get_file("bucket", name))
        content = self._contents[name][1]
        if wanted := request.get_header("range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            start = int(first) if first else max(len(content) - int(last), 0)
            stop = min(int(last) + 1, len(content)) if first and last else len(content)
            response["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            response.status = http.HTTPStatus.PARTIAL_CONTENT
            content = content[start:stop]
        response["x-goog-generation"] = generation
        response.write_file(content)


def _refuse(response: Any, status: int, message: str) -> None:
    response.status = http.HTTPStatus(status)
    response.json({"error": {"code": status, "message": message}})
