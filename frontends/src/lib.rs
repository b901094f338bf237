//! Thin translations from gRPC and HTTP onto the broker's operations.

pub mod grpc;
pub mod http;
