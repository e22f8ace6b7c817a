"""A device without a model, which checks each plan that it runs, and a loop that drives it."""

import random
from collections import defaultdict, deque
from itertools import accumulate

from fake_host import FakeHost

from scheduler.footprint import token_pages
from scheduler.requests import TokenLogprobs
from scheduler.scheduler import Scheduler
from scheduler.step_plan import NO_SNAPSHOT, NO_TOKEN, PADDING_INDEX, PADDING_PAGE, Pool, StepResult

VOCABULARY = 23
# Cache entries that no later forward may read.
REJECTED, UNREAD, CANVAS = "rejected", "unread", "canvas"


def next_token(history, banned_ids=()):
    token = hash(tuple(history)) % VOCABULARY
    while token in banned_ids:
        token += 1
    return token


def unmask(prompt, canvas, mask_id):
    return [next_token([*prompt, *canvas, place], (mask_id,)) for place in range(len(canvas))]


def score(history, token):
    return TokenLogprobs(float(hash((*history, token)) % 2**32), [], [], [])


def expected_output(spec, mask_id=0):
    """What the request yields when it runs alone, with nothing cached."""
    if spec.canvas:
        return unmask(spec.prompt_ids, spec.canvas, mask_id)[: spec.max_new_tokens]
    tokens = list(spec.prompt_ids)
    for count in range(spec.max_new_tokens):
        banned_ids = spec.stop_token_ids if count < spec.min_new_tokens else ()
        tokens.append(next_token(tokens, banned_ids))
        if tokens[-1] in spec.stop_token_ids:
            break
    return tokens[len(spec.prompt_ids) :]


def expected_scores(spec):
    prompt = spec.prompt_ids
    start = spec.logprobs.prompt_start if spec.logprobs else len(prompt)
    return [score(prompt[:position], prompt[position]) for position in range(start, len(prompt))]


class FakeDevice:
    """Its caches hold token ids, and its next token depends on all that it reads back."""

    def __init__(self, config, page_count, host=None):
        self.config, self.page_count = config, page_count
        self.host = host and FakeHost(self, host)
        self.token_pages = token_pages(config, page_count)
        self.cache, self.draft_cache, self.snapshots = {}, {}, {}
        self.admissions, self.pages, self.length, self.last = {}, {}, {}, {}  # By request index.
        self.followers = {}  # By slot: the next token, on which a chain draft's KV depends.
        self.writers = {}  # The request index that wrote each slot in this step.
        # By request index and layer table, and by slot of the pool that all of those tables share.
        self.layer_pages, self.layer_cache, self.layer_writers = {}, {}, {}
        self.layer_reads = []  # What this step attended to, checked once it has stored everything.
        self.computed = 0
        self.rng = random.Random(0)

    def update_weights(self):
        """All that the old weights computed is void, so reading any of it fails."""
        for state in (self.cache, self.draft_cache, self.snapshots, self.layer_cache):
            state.clear()
        if self.host:
            self.host.slots.clear()

    def run(self, plan):
        rows = self.config.decode_rows(plan.speculates)
        tokens = plan.counts.decodes * rows + plan.counts.prefill_tokens
        assert tokens or plan.canvas_indices or plan.copies
        assert tokens <= self.config.max_step_tokens
        assert len(plan.canvas_indices) <= self.config.max_canvases
        self.computed += tokens
        self.writers, self.layer_writers, self.layer_reads = {}, {}, []
        if self.host:
            self.host.run(plan)
        self._update_table(plan)
        chunked = [chunk.request_index for chunk in plan.chunks]
        busy = [*chunked, *plan.decode_indices]
        assert len(set(busy)) == len(busy), "a request has two parts in one step"
        admitted = {new.request_index for new in plan.admissions}
        assert len(admitted) == len(plan.admissions), "a request index is given twice"
        assert admitted <= set(chunked) or plan.copies, "a request is admitted with no chunk"
        scores, starts = [], dict(self.length)
        for chunk in plan.chunks:
            scores += self._prefill(chunk)
        sampled = [token for index in plan.decode_indices for token in self._decode(index, rows)]
        sampled += [self._sample(chunk.request_index) for chunk in plan.chunks if chunk.samples]
        sampled += [token for index in plan.canvas_indices for token in self._read_canvas(index)]
        if self.config.lookahead:
            self._follow(plan, starts)
        for slots, expected in self.layer_reads:
            assert [self.layer_cache.get(slot) for slot in slots] == expected, "a page given away"
        return StepResult(sampled, {}, scores)

    def _follow(self, plan, starts):
        """A chain draft stores each row that the step confirmed, and later reads all of them."""
        spans = [(index, starts[index], self.length[index], None) for index in plan.decode_indices]
        spans += [(c.request_index, c.start, c.end, c.next_id) for c in plan.chunks]
        expected = {}
        for index, start, end, next_id in spans:
            after = self.last[index] if end == self.length[index] and next_id is None else next_id
            slots = [self._slot(index, position) for position in range(end)]
            expected[index] = list(zip(slots, [*self._read(index, end)[1:], after], strict=True))
            self.followers.update(expected[index][start:])
        for rows in expected.values():
            assert all(self.followers[slot] == token for slot, token in rows), "a stale draft row"

    def _update_table(self, plan):
        for new in plan.admissions:
            self.admissions[new.request_index] = new
            self.pages[new.request_index] = dict(enumerate(new.pages))
            self.length[new.request_index] = new.length - 1
            self.layer_pages[new.request_index] = defaultdict(dict)
            if new.snapshot != NO_SNAPSHOT:
                self._save_state(new.request_index, self.snapshots[new.snapshot])
        for run in plan.page_runs:
            self.layer_pages[run.request_index][run.table].update(enumerate(run.pages, run.index))
        for new in plan.new_pages:
            assert new.request_index in plan.decode_indices, (
                "a new page for a request that does not decode"
            )
            self.pages[new.request_index][new.index] = new.page

    def _prefill(self, chunk):
        for position, token in enumerate(chunk.token_ids, chunk.start):
            self._write(chunk.request_index, position, token, draft_token=token)
        history = self._read(chunk.request_index, chunk.end)
        self._attend(chunk.request_index, chunk.start, chunk.end)
        self._check_draft(chunk.request_index, chunk.end)
        if self.config.snapshots:
            state = self.snapshots[chunk.request_index] if chunk.start else []
            assert state == history[: chunk.start], "wrong snapshot"
            self._save_state(chunk.request_index, history)
        for length, slot in chunk.snapshots.items():
            if slot != NO_SNAPSHOT:
                assert slot in self.config.snapshot_slots
                self._save_state(slot, history[:length])
        if chunk.scoring is None:
            return []
        offset, next_ids = chunk.scoring.offset, chunk.scoring.next_ids
        assert 0 <= offset <= len(chunk.token_ids) - len(next_ids), "scores outside the chunk"
        scored = enumerate(next_ids, chunk.start + offset + 1)
        return [score(history[:position], token) for position, token in scored]

    def _save_state(self, slot, history):
        self._check_write(Pool.STATES, slot)
        self.snapshots[slot] = history

    def _check_write(self, pool, place):
        if self.host:
            self.host.check_write(pool, place)

    def _decode(self, index, rows):
        start, drafted = self.length[index], max(rows - 1, 1)
        end = min(start + rows, self.admissions[index].max_length - 1)
        accepted, sampled = self.rng.randint(1, rows), []
        # A draft never reads its own last proposal, so it catches up in the next round.
        before = self._slot(index, start - 1)
        self.draft_cache[before] = self.cache[before]
        self._check_draft(index, start)
        for offset, position in enumerate(range(start, end)):
            token = self.last[index] if offset < accepted else REJECTED
            self._write(index, position, token, draft_token=token if offset < drafted else UNREAD)
            if offset < accepted:
                sampled.append(self._sample(index))
        self._attend(index, start, self.length[index], lead=self.config.unread_tail)
        return sampled + [NO_TOKEN] * (rows - len(sampled))

    def _sample(self, index):
        self.length[index] += 1
        admission, position = self.admissions[index], self.length[index]
        banned_ids = admission.banned_ids if position < admission.banned_until else ()
        self.last[index] = next_token(self._read(index, position), banned_ids)
        return self.last[index]

    def _read_canvas(self, index):
        admission, start = self.admissions[index], self.length[index]
        for position in range(start, start + len(admission.canvas)):
            self._write(index, position, CANVAS, draft_token=CANVAS)
        self._attend(index, start, start + len(admission.canvas))
        (mask_id,) = admission.banned_ids
        return unmask(self._read(index, start), admission.canvas, mask_id)

    def _slot(self, index, position):
        page = self.pages[index][position // self.config.page_size]
        assert index != PADDING_INDEX and PADDING_PAGE < page <= self.token_pages
        if self.host:
            self.host.check_read(Pool.PAGES, page)
        return page, position % self.config.page_size

    def _layer_slot(self, index, table, position):
        page = self.layer_pages[index][table][position // self.config.page_size]
        assert PADDING_PAGE < page <= self.page_count * self.config.kv_tables
        if self.host:
            self.host.check_read(Pool.LAYER_PAGES, page)
        return page, position % self.config.page_size

    def _attend(self, index, start, end, lead=0):
        """Store a KV that tells its table and whole prefix, and read what each window sees.

        A draft's first query precedes `start` by `lead`.
        """
        if not self.config.table_windows:
            return
        tokens = (self.cache[self._slot(index, position)] for position in range(end))
        prefixes = list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))
        for table, window in enumerate(self.config.table_windows, start=1):
            first = 0 if window is None else max(start - lead - window + 1, 0)
            slots = [self._layer_slot(index, table, position) for position in range(first, end)]
            entries = [(table, prefix) for prefix in prefixes[first + 1 :]]
            self.layer_cache.update(
                zip(slots[start - first :], entries[start - first :], strict=True)
            )
            self.layer_reads.append((slots, entries))

    def _write(self, index, position, token, draft_token):
        slot = self._slot(index, position)
        assert self.writers.setdefault(slot, index) == index, "two requests share a slot"
        self._check_write(Pool.PAGES, slot[0])
        self.cache[slot], self.draft_cache[slot] = token, draft_token
        for table in range(1, len(self.config.table_windows) + 1):
            slot = self._layer_slot(index, table, position)
            assert self.layer_writers.setdefault(slot, (index, table)) == (index, table)
            self._check_write(Pool.LAYER_PAGES, slot[0])
            self.layer_cache[slot] = REJECTED  # Until `_attend` stores the tokens that are kept.

    def _read(self, index, length):
        history = [self.cache[self._slot(index, position)] for position in range(length)]
        assert REJECTED not in history and CANVAS not in history, "KV that must not be reused"
        return history

    def _check_draft(self, index, length):
        if self.config.draft_steps:
            history = [self.draft_cache[self._slot(index, position)] for position in range(length)]
            assert history == self._read(index, length), "the draft has not read a cached token"


class Loop:
    """The leader's loop. With `overlap`, each step is planned before the previous is completed."""

    def __init__(self, config, page_count, overlap=True, host=None):
        self.scheduler = Scheduler(config, page_count, host)
        self.device = FakeDevice(config, page_count, host)
        self.copy_steps = 0  # For how many steps a batch of copies stays in flight.
        self.batches = deque(maxlen=8)  # The last one issued, as of each of the latest steps.
        self.overlap = overlap
        self.in_flight = deque()
        self.outputs, self.scores, self.finished = {}, {}, {}  # By request id.

    def add(self, *specs):
        for spec in specs:
            self.scheduler.add(spec)

    def step(self, speculates=True):
        if host := self.device.host:
            self.batches.appendleft(host.issued)
            finished = self.batches[self.copy_steps] if self.copy_steps < len(self.batches) else 0
            self.scheduler.note_copied(max(finished, host.awaited))
        plan = self.scheduler.schedule(speculates=speculates)
        if plan:
            self.in_flight.append(self.device.run(plan))
        if len(self.in_flight) > (1 if plan and self.overlap else 0):
            for progress in self.scheduler.complete(self.in_flight.popleft()):
                self._record(progress)
        return plan

    def step_until(self, condition, most_steps=20_000):
        for _ in range(most_steps):
            if condition():
                return
            self.step()
        raise AssertionError(f"still waiting after {most_steps} steps")

    def drain(self):
        self.step_until(lambda: not (self.scheduler.has_work or self.in_flight))

    def serve(self, spec):
        """Run a request to its end, check its tokens, and return its last progress."""
        self.add(spec)
        self.drain()
        assert self.outputs[spec.id] == expected_output(spec, self.device.config.mask_id)
        return self.finished[spec.id]

    def _record(self, progress):
        request_id = progress.request_id
        assert request_id not in self.finished
        if request_id in self.outputs:
            assert progress.prompt_logprobs is None, "scores come with the first token"
        else:
            self.scores[request_id] = progress.prompt_logprobs or []
        self.outputs.setdefault(request_id, []).append(progress.token_id)
        if progress.finish:
            self.finished[request_id] = progress


def steps_to_first_token(loop, spec):
    """Add a request. Returns 1 if the very next step samples its first token, and so on."""
    loop.add(spec)
    steps = 0
    while spec.id not in loop.outputs:
        loop.step()
        steps += 1
        assert steps < 50, "the request is still waiting"
    return steps - loop.overlap  # With overlap, a step's tokens are read during the next one.
