"""Running this package's installed apps on Flower's tasks, in place of Flower's own executor (SuperExec).

The stock executor installs and runs whatever code the server sends, in a new process for each message, and Flower has
no public way to replace that. With this one a client runs nothing of the server's, and keeps its features and its model
in memory between rounds.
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


class Executor:
    """Takes tasks from the Runtime API of a SuperLink or SuperNode on this machine, and runs them in this process."""

    def __init__(self, port: int, secret: Path, authority: bytes | None = None) -> None:
        """`secret` is the file that guards the API. `authority` is the root certificate, if the API uses TLS."""
        self._address = f"{LOOPBACK}:{port}"
        self._authority = authority
        guarded = frozenset({"/flwr.proto.Runtime/AcquireTask"})
        signer = SuperExecAuthHttpInterceptor(master_secret=secret.read_bytes(), protected_methods=guarded)
        self._api = self._connect(signer)

    def run_client_app(self, app: ClientApp) -> None:
        """Answers the next message with the app. It does nothing if none is waiting or the SuperNode is down."""
        with suppress(httpx.HTTPError):
            token = self._acquire_task(TaskType.CLIENT_APP)
            if not token:
                return
            with self._running_task(token) as api:
                message, context, *_ = pull_task_input(api)
                push_message(api, app(message, context), context)

    def run_server_app(self, app: ServerApp) -> None:
        """Runs the app to its end, as the task of the run that was started on the SuperLink."""
        token = self._acquire_task(TaskType.SERVER_APP)
        with self._running_task(token) as api:
            task = api.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id = task.task_id
            TaskIdentity.run_id = task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            with closing(HttpGrid(self._address, False, self._authority, token=token)) as grid:
                grid.set_run(run_from_proto(task.run))
                app(grid, context_from_proto(task.context))

    def _acquire_task(self, kind: TaskType) -> str:
        """Returns the token of a waiting task of this kind, which is empty if there is none."""
        return self._api.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token

    def _connect(self, interceptor: RuntimeTokenHttpInterceptor | SuperExecAuthHttpInterceptor) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            server_address=self._address,
            insecure=not self._authority,
            root_certificates=self._authority,
            interceptors=[interceptor],
        )

    @contextmanager
    def _running_task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Yields the task's connection, sends its heartbeat during the block, and then reports it complete."""
        with closing(self._connect(RuntimeTokenHttpInterceptor(token))) as api:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(api))
            heartbeat.start()
            try:
                yield api
            finally:
                heartbeat.stop()
            push_task_output(api, None, SubStatus.COMPLETED, "")
