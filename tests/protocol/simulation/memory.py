"""One rank's simulated memory. It knows who owns each page, and checks every write against that."""

import zlib

from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Staging
from tests.protocol.simulation.checks import require

# Each buffer, and each staging, starts a block of its own.
BLOCK = 1 << 20
ROWS = 144


class Memory:
    def __init__(self, rng, buffers, page_size):
        self.buffers = buffers
        self.regions = {}
        self._rng = rng
        self._blocks = {}
        self._pools = {}
        self._next_block = rng.randrange(1, 1 << 20)
        for buffer in buffers:
            address = self._add(ROWS * buffer.stride)
            self._pools[address // BLOCK] = buffer
            self.regions.setdefault(buffer.stream, []).append(Region(address, ROWS * buffer.stride))
        self._page_rows = {name: 1 if name == "mamba" else page_size for name in self.regions}
        self._free = {name: list(range(ROWS // n))[::-1] for name, n in self._page_rows.items()}
        self._owners = {name: {} for name in self.regions}

    def add_staging(self, slots, slot_bytes):
        size = slots * slot_bytes + SPARE_BYTES
        return Staging(Region(self._add(size), size), slot_bytes, slots)

    def allocate(self, stream, request, positions):
        """Pages for `positions`, the most recently freed first. Returns them and the rows."""
        size = self._page_rows[stream]
        first, stop = positions.start // size, -(-positions.stop // size)
        pages = [self._free[stream].pop() for _ in range(first, stop)]
        if self._rng.random() < 0.4:
            self._rng.shuffle(pages)
        self._owners[stream].update(dict.fromkeys(pages, request))
        span = range(first * size, positions.stop)
        return pages, {at: pages[at // size - first] * size + at % size for at in span}

    def store(self, stream, rows, request):
        """`rows` has the row of each position."""
        for block, buffer in self.of_stream(stream):
            for position, row in rows.items():
                at = row * buffer.stride
                block[at : at + buffer.stride] = buffer.row(request, position)

    def verify(self, stream, rows, request):
        for block, buffer in self.of_stream(stream):
            held = [block[row * buffer.stride : (row + 1) * buffer.stride] for row in rows.values()]
            require(held == [buffer.row(request, at) for at in rows], "wrong bytes", buffer.name)

    def release(self, request):
        for stream, owners in self._owners.items():
            self.free(stream, [page for page, owner in owners.items() if owner is request])

    def free(self, stream, pages):
        """The next owner writes to the pages at once."""
        for block, buffer in self.of_stream(stream):
            size = self._page_rows[stream] * buffer.stride
            scribble = b"\xee" * size
            for page in pages:
                block[page * size : (page + 1) * size] = scribble
        for page in reversed(pages):
            del self._owners[stream][page]
            self._free[stream].append(page)

    def holds_pages(self):
        return any(self._owners.values())

    def of_stream(self, stream):
        return [(self._blocks[key], b) for key, b in self._pools.items() if b.stream == stream]

    def read(self, address, size):
        key, offset = divmod(address, BLOCK)
        data = self._blocks[key][offset : offset + size]
        require(len(data) == size, "wrong bytes", "a read runs past its buffer")
        return data

    def write(self, address, data, request=None):
        key, offset = divmod(address, BLOCK)
        block, end = self._blocks[key], offset + len(data)
        require(end <= len(block), "wrong bytes", "a write runs past its buffer")
        if (buffer := self._pools.get(key)) is not None:
            size, owners = (
                self._page_rows[buffer.stream] * buffer.stride,
                self._owners[buffer.stream],
            )
            for page in range(offset // size, (end - 1) // size + 1):
                require(owners.get(page) is request, "late write", "the page has a new owner")
        block[offset:end] = data

    def gather(self, pieces, rows, slot):
        self.write(slot, b"".join(self._read_pieces(pieces, rows)))

    def scatter(self, pieces, rows, slot, request):
        size, rows = pieces.length, rows.tolist()
        packed, at = self.read(slot, size * len(rows) * len(pieces.address)), 0
        for address, stride in zip(pieces.address.tolist(), pieces.stride.tolist(), strict=True):
            for row in rows:
                self.write(address + row * stride, packed[at : at + size], request)
                at += size

    def digests(self, pieces, rows):
        return b"".join(zlib.crc32(p).to_bytes(8, "big") for p in self._read_pieces(pieces, rows))

    def _read_pieces(self, pieces, rows):
        rows = rows.tolist()
        for address, stride in zip(pieces.address.tolist(), pieces.stride.tolist(), strict=True):
            yield b"".join([self.read(address + row * stride, pieces.length) for row in rows])

    def _add(self, size):
        self._next_block += 1
        self._blocks[self._next_block] = bytearray(size)
        return self._next_block * BLOCK


class TokenStripes(Memory):
    """Decode context parallelism: the `ranks` take turns to hold a token."""

    def __init__(self, ranks, rank, rng, buffers, page_size):
        super().__init__(rng, buffers, page_size // ranks)
        self._ranks, self._rank, self._page_size = ranks, rank, page_size

    def allocate(self, stream, request, positions):
        size, held = self._page_size, self._page_rows[stream]
        first, stop = positions.start // size, -(-positions.stop // size)
        pages, rows = super().allocate(stream, request, range(first * held, stop * held))
        own = (at for at in positions if at % self._ranks == self._rank)
        return pages, {at: rows[at // self._ranks] for at in own}


class PageStripes(Memory):
    """KV sharding: the `ranks` take turns to hold a page, from one that depends on the request."""

    def __init__(self, ranks, rank, *arguments):
        super().__init__(*arguments)
        self._ranks, self._rank = ranks, rank

    def allocate(self, stream, request, positions):
        def holder(page):
            return (page + request.tokens) % self._ranks

        size, (pages, rows) = self._page_rows[stream], super().allocate(stream, request, positions)
        numbered = enumerate(pages, positions.start // size)
        own = {at: row for at, row in rows.items() if holder(at // size) == self._rank}
        return [page * self._ranks + holder(index) for index, page in numbered], own
