"""Track this host's pending points, and save each chunk when its last point finishes."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from .axis import Indices
from .chunks import Chunks
from .hosts import assign_chunks_to_hosts

if TYPE_CHECKING:
    from .store import Store
    from .verification import Verifier


class ChunkTracker:
    """Loads this host's chunks from `store`. `missing` marks its points that remain to compute."""

    def __init__(self, chunks: Chunks, store: "Store | None", verifier: "Verifier") -> None:
        self._store, self._verifier, self.chunk_ids = store, verifier, chunks.get_chunk_ids()
        self._remaining = np.bincount(self.chunk_ids)
        self.owners = assign_chunks_to_hosts(self._remaining.size, jax.process_count())
        is_owned = self.owners == jax.process_index()
        self._remaining[~is_owned] = 0
        self.owned_count = int(self._remaining.sum())
        for chunk in np.flatnonzero(is_owned).tolist():
            if store is not None and store.read_chunk(chunk):
                self._remaining[chunk] = 0
        self.missing = self._remaining[self.chunk_ids] > 0
        self._is_loaded = is_owned & (self._remaining == 0)

    def find_mismatch(self) -> str | None:
        """Describe a loaded value that the function does not reproduce, or return None."""
        if self._store is None:
            return None
        is_stored = self._is_loaded[self.chunk_ids]
        return self._verifier.find_mismatch(
            is_stored, sample_each_label=not self._store.has_same_digest
        )

    def mark_finished(self, points: Indices) -> None:
        points = points[self.missing[points]]
        self.missing[points] = False
        chunks, counts = np.unique(self.chunk_ids[points], return_counts=True)
        self._remaining[chunks] -= counts
        if self._store is None:
            return
        for chunk in chunks[self._remaining[chunks] == 0]:
            # A concurrent sweep may have saved this chunk, and may have another function.
            if not self._store.read_chunk(chunk):
                self._store.write_chunk(chunk)
            elif mismatch := self._verifier.find_mismatch(self.chunk_ids == chunk):
                raise self._store.make_mismatch_error(mismatch)
