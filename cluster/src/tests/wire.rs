//! A network whose links can be cut in either direction. Bytes wait at a cut, as they do in TCP.

use std::{collections::BTreeSet, io, time::Duration};

use futures::future::BoxFuture;
use rangelog_runtime::{
    network::{Listener, Network, Stream},
    simulation::Loopback,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    sync::watch,
    time::sleep,
};

const LATENCY: Duration = Duration::from_millis(1);

/// The pairs of labels between which nothing passes, from the first to the second.
pub type Cuts = watch::Sender<BTreeSet<(u32, u32)>>;

/// One node's view. An address is a label, a colon and any text.
pub struct Wire {
    pub label: u32,
    pub network: Loopback,
    pub cuts: Cuts,
}

impl Network for Wire {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let other = address.split(':').next().unwrap().parse().unwrap();
            let out = (self.label, other);
            let back = (other, self.label);
            self.cuts.subscribe().wait_for(|cuts| !cuts.contains(&out) && !cuts.contains(&back)).await.unwrap();
            let (far_reader, far_writer) = tokio::io::split(self.network.connect(address).await?);
            let (caller, near) = tokio::io::duplex(1 << 16);
            let (near_reader, near_writer) = tokio::io::split(Box::new(near) as Stream);
            tokio::spawn(relay(near_reader, far_writer, self.cuts.clone(), out));
            tokio::spawn(relay(far_reader, near_writer, self.cuts.clone(), back));
            Ok(Box::new(caller) as _)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.network.listen(address)
    }
}

async fn relay(mut from: ReadHalf<Stream>, mut to: WriteHalf<Stream>, cuts: Cuts, link: (u32, u32)) {
    let mut buffer = vec![0; 1 << 16];
    let mut cuts = cuts.subscribe();
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        sleep(LATENCY).await;
        _ = cuts.wait_for(|cuts| !cuts.contains(&link)).await;
        if length == 0 || to.write_all(&buffer[..length]).await.is_err() {
            _ = to.shutdown().await;
            return;
        }
    }
}
