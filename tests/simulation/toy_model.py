"""A model whose every token depends on all the KV that it reads, so a stale block shows."""

from baton.simulation.device import Device

VOCABULARY = 7


def entry(token, position, before):
    return hash((token, position, before))


def next_token(entries, seed):
    return hash((sum(entries), seed)) % VOCABULARY


def reference(prompt, params):
    """The output, computed with no blocks at all."""
    tokens, entries = list(prompt), []
    while len(tokens) < len(prompt) + params.max_tokens:
        for position in range(len(entries), len(tokens)):
            entries.append(entry(tokens[position], position, entries[-1] if entries else 0))
        tokens.append(next_token(entries, params.seed))
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(prompt) :]


class ToyDevice(Device):
    def __init__(self, timeline, hardware):
        super().__init__(timeline, hardware)
        self.kv = [
            [-1] * hardware.block_size for _ in range(hardware.blocks + hardware.host_blocks)
        ]
        self.tokens, self.tables, self.seeds = {}, {}, {}

    def copy_block(self, source, target_device, target):
        target_device.kv[target] = list(self.kv[source])

    def compute(self, plan, ends_s):
        for row, _, params in plan.setups:
            self.tokens[row], self.tables[row], self.seeds[row] = {}, {}, params.seed
        for table, writes in ((self.tokens, plan.token_writes), (self.tables, plan.block_writes)):
            for row, start, values in writes:
                table[row].update(enumerate(values, start))
        size, sampled, written = self.hardware.block_size, [], []
        for row, start, count, samples in plan.segments:
            table = self.tables[row]
            entries = [self.kv[table[at // size]][at % size] for at in range(start)]
            for at in range(start, start + count):
                entries.append(entry(self.tokens[row][at], at, entries[-1] if entries else 0))
                written.append((table[at // size], at % size, entries[-1]))
                if at >= start + count - samples:
                    sampled.append(next_token(entries, self.seeds[row]))
            if samples:
                self.tokens[row][start + count] = sampled[-1]
        self._write(written)
        # A real step may write at any time until it ends, so a block reused too soon is spoiled.
        self.timeline.at(ends_s, lambda: self._write(written, ends_s))
        self._last = (ends_s, written)
        return sampled

    def _write(self, written, ended_s=None):
        for block, slot, value in written:
            self.kv[block][slot] = value
        if ended_s is not None and self._last[0] > ended_s:
            self._write(self._last[1])  # the step launched behind it has the last word
