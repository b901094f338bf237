//! Stories of whole control planes, on simulated disks, a network that can be cut, and a paused clock.

mod emptied_founders;
mod failover;
mod founding;
mod membership;
mod old_copies;
mod recovery;
mod stand_in;
mod wire;
mod world;
