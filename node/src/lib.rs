//! A replicated log broker.
