"""Running our own installed apps on Flower's tasks.

Flower's stock executor runs whatever code the server sends, in a new process for each message. This takes its place,
so a home runs nothing of the server's, and keeps its features and its model in memory between rounds.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullTaskInputRequest
from flwr.serverapp import ServerApp
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from habitat_sdb.deployment.credentials import LOOPBACK


class Runtime:
    """A SuperLink's or a SuperNode's Runtime API, on this machine."""

    def __init__(self, port: int, secret: Path, authority: bytes | None = None) -> None:
        self._address = f"{LOOPBACK}:{port}"
        self._authority = authority
        guarded = frozenset({"/flwr.proto.Runtime/AcquireTask"})
        self._client = self._connect(
            SuperExecAuthHttpInterceptor(master_secret=secret.read_bytes(), protected_methods=guarded)
        )

    def run_client(self, app: ClientApp) -> None:
        """Answers the next message, if one is waiting."""
        with suppress(httpx.HTTPError):
            if token := self._acquire(TaskType.CLIENT_APP):
                with self._task(token) as client:
                    message, context, *_ = pull_task_input(client)
                    push_message(client, app(message, context), context)

    def run_server(self, app: ServerApp, **run_config: str) -> None:
        with self._task(token := self._acquire(TaskType.SERVER_APP)) as client:
            given = client.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id = given.task_id
            TaskIdentity.run_id = given.run.run_id
            TaskIdentity.node_id = given.context.node_id
            with closing(HttpGrid(self._address, False, self._authority, token=token)) as grid:
                grid.set_run(run_from_proto(given.run))
                context = context_from_proto(given.context)
                context.run_config = dict(run_config)
                app(grid, context)

    def _acquire(self, kind: TaskType) -> str:
        return self._client.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token

    def _connect(self, interceptor: RuntimeTokenHttpInterceptor | SuperExecAuthHttpInterceptor) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            server_address=self._address,
            insecure=not self._authority,
            root_certificates=self._authority,
            interceptors=[interceptor],
        )

    @contextmanager
    def _task(self, token: str) -> Iterator[RuntimeHttpClient]:
        with closing(self._connect(RuntimeTokenHttpInterceptor(token))) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            try:
                yield client
            finally:
                heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")
