"""The request path that every dialect shares."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager

from paceline.config.settings import Settings
from paceline.server.chat import recording
from paceline.server.chat.events import Done, Event, Waiting
from paceline.server.chat.images import ImageLoader
from paceline.server.chat.model import TextModel, text_model
from paceline.server.chat.plan import check_limits, make_plan, no_images
from paceline.server.chat.record import Record
from paceline.server.chat.request import ChatRequest
from paceline.server.chat.run import Run
from paceline.server.errors import ApiError
from paceline.server.pool import Pool
from paceline.server.sandbox.client import sandbox

log = logging.getLogger(__name__)


def _naming_constraint(error: ApiError, request: ChatRequest) -> ApiError:
    """Whoever compiles a schema or a grammar, the plan or the worker, does not know the client's field."""
    field = request.constrained_by
    about = error.param in ("response_format", "grammar") or error.message.startswith("The grammar")
    if field is None or error.status != 400 or not about:
        return error
    return ApiError(400, f"{field}: {error.message}", code=error.code or "invalid_grammar", param=field)


class Chat:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self.pool, self.settings = pool, settings
        self.observers: list[Callable[[Record], None]] = []  # each is told of each request when it ends
        sandbox.compile_s = settings.limits.compile_s
        self._images = ImageLoader(settings.limits, allow_remote=settings.allow_remote_images)
        self._running: dict[asyncio.Task[None], Record] = {}

    @property
    def in_flight(self) -> list[Record]:
        return list(self._running.values())

    async def answer(self, request: ChatRequest) -> AsyncGenerator[Event, None]:
        """Closing the stream stops the work. A slow reader holds up nobody: its events wait in a queue."""
        queue: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        record = Record()
        task = asyncio.create_task(self._produce(request, record, queue.put_nowait))
        self._running[task] = record
        task.add_done_callback(self._retire)
        try:
            event: Event | ApiError | None = None
            while not isinstance(event, Done):
                try:
                    async with asyncio.timeout(self.settings.keepalive_s):
                        event = await queue.get()
                except TimeoutError:
                    event = Waiting()
                if isinstance(event, ApiError):
                    raise event
                yield event
        finally:
            task.cancel()

    async def model(self, name: str | None) -> TextModel:
        """A model's tokenizer and template. This starts no worker."""
        served = self.pool.resolve(name)
        return await asyncio.to_thread(text_model, served.path, served.model_id, served.chat_template)

    async def prompt_tokens(self, request: ChatRequest) -> list[int]:
        """The prompt that `answer` would send, with one token for each image. This starts no worker."""
        check_limits(request, self.settings.limits)
        plan = await asyncio.to_thread(make_plan, self.pool.resolve(request.model), request, fit=False)
        return plan.prompts[0].tokens

    @contextmanager
    def tracking(self) -> Iterator[Record]:
        """Counts the current task's work, such as embedding, as one request."""
        task = asyncio.current_task()
        assert task is not None
        record = self._running[task] = Record()
        try:
            yield record
        except Exception as error:
            record.outcome, record.status = "error", error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            self._retire(task)

    async def _produce(
        self, request: ChatRequest, record: Record, emit: Callable[[Event | ApiError], None]
    ) -> None:
        try:
            await self._run(request, record, emit)
            emit(record.done())
        except asyncio.CancelledError:
            record.outcome = "cancelled"
            emit(ApiError(503, "The server is shutting down.", code="shutting_down"))  # if anyone listens
            raise
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("A request failed unexpectedly")
                error = ApiError(
                    500, f"The server failed unexpectedly ({type(error).__name__}). Its log has the details."
                )
            record.outcome, record.status = "error", error.status
            emit(_naming_constraint(error, request))

    async def _run(self, request: ChatRequest, record: Record, emit: Callable[[Event], None]) -> None:
        served = self.pool.resolve(request.model)
        record.name, record.model_id = served.name, served.model_id
        check_limits(request, self.settings.limits)
        # Before the lease, so that a bad request loads and evicts nothing.
        plan = await asyncio.to_thread(make_plan, served, request)
        images = [await self._images.load(image.url) for image in plan.images]
        if served.record_bytes is not None:
            path = recording.recording_path(self.settings.home, served.model_id)
            await asyncio.to_thread(recording.record, path, served.record_bytes, request, served.defaults)
        async with self.pool.lease(served, request.options.priority) as lease:
            record.engine = lease.ready.engine
            if images and lease.ready.image_token is None:
                raise no_images(served, "its vision tower could not be loaded, and its fallbacks say why")
            await Run(request, plan, lease, record, emit).all_choices(images)

    def _retire(self, task: asyncio.Task[None]) -> None:
        record = self._running.pop(task)
        record.ended_at = time.monotonic()
        for observe in self.observers:
            observe(record)
