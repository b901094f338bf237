//! Rangelog's data plane: stored copies of segments, and the primary that writes them.
