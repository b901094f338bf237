//! Holds the object store against the metadata, to show that it has all that it should, and nothing else (S1, S2).

use std::{collections::BTreeSet, time::Duration};

use rangelog_peer::ObjectKind;
use rangelog_runtime::simulation::SimObjects;

use super::{Host, PATIENCE, Simulation};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);

impl Simulation {
    /// The object store, to inspect or to make misbehave.
    pub fn objects(&self) -> &SimObjects {
        &self.objects
    }

    /// Gives a node an object store of its own from its next start, as a directory that is not shared would be.
    pub fn unshare_objects(&mut self, node: Host) {
        self.site(node).machine.objects = SimObjects::new(node.into());
    }

    /// Lets time pass until the store has an object for each sealed segment of a tiered topic, a manifest for each such
    /// topic, and nothing else. Says what is amiss if that never comes about.
    pub fn run_until_tiered(&mut self) -> Result<(), String> {
        let deadline = self.now() + PATIENCE;
        loop {
            match self.check_objects() {
                Err(_) if self.now() < deadline => self.run_for(CHECK_INTERVAL),
                verdict => return verdict,
            }
        }
    }

    fn check_objects(&self) -> Result<(), String> {
        if let Some((name, _)) =
            self.objects.stored().iter().find(|(it, count)| **count > 1 && !it.starts_with("probes"))
        {
            return Err(format!("the name {name} was used twice"));
        }
        let metadata = self.metadata();
        let mut contents = BTreeSet::from_iter(self.objects.contents());
        for range in metadata.ranges() {
            if let Some(untiered) = range.first_untiered().filter(|_| metadata.is_tiered(range.topic)) {
                return Err(format!("{untiered:?} has not been uploaded"));
            }
            for object in range.sealed.iter().filter_map(|sealed| sealed.object.as_ref()) {
                let name = metadata.object_name(ObjectKind::Segment, object.id);
                contents.take(&name).ok_or_else(|| format!("object {name} is missing"))?;
            }
        }
        if let Some(landmark) = metadata.landmark() {
            contents.take(&landmark).ok_or_else(|| format!("the landmark {landmark} is missing"))?;
        }
        let Some(cluster) = metadata.cluster_id() else { return Err("there is no cluster".to_owned()) };
        contents.retain(|name| name.contains(&cluster.to_string()));
        let is_manifest = |name: &String| name.starts_with(&ObjectKind::Manifest.directory(cluster));
        let tiered = metadata.topics().filter(|topic| metadata.is_tiered(topic.id)).count();
        if metadata.garbage_count() > 0 || metadata.outdated_manifests().next().is_some() {
            return Err(format!("the controller is behind, with {} objects to delete", metadata.garbage_count()));
        } else if contents.len() != tiered || !contents.iter().all(is_manifest) {
            return Err(format!("the store has leaked some of {contents:?}, since only {tiered} topics are tiered"));
        }
        Ok(())
    }
}
