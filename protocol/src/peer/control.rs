//! Calls of the control plane. Their methods are numbered from 1 to 39.
