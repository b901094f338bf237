//! Rangelog's control plane: metadata on Raft, liveness, placement and sealing.
