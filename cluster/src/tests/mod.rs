//! Stories of whole control planes, on simulated disks, a network that can be cut, and a paused clock.

mod failover;
mod founding;
mod membership;
mod recovery;
mod stand_in;
mod wire;
mod world;
