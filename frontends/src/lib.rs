//! Thin translations from gRPC, Kafka's protocol and HTTP onto the broker's operations.

pub mod grpc;
pub mod http;
pub mod kafka;
mod overlap;
mod shared;
