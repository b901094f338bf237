//! Groups' settings. They are here, and not with a group's coordinator, since any node needs them to answer a member,
//! and since they are set before the group exists and outlast it.

use std::sync::{Arc, LazyLock};

use rangelog_peer::messages::control::GroupSettings as Stored;
use rangelog_protocol::{ErrorKind, FormatLevel, Result, group::GroupSettings};

use super::{Metadata, to_settings};

const MAX_GROUPS_WITH_SETTINGS: usize = 10_000;

static DEFAULTS: LazyLock<Arc<GroupSettings>> = LazyLock::new(Arc::default);

impl Metadata {
    /// The settings of the group with this name, whether or not there is one.
    pub fn group_settings(&self, group: &str) -> &Arc<GroupSettings> {
        self.groups.get(group).unwrap_or(&DEFAULTS)
    }

    /// The names of the groups for which something has been set, in order.
    pub fn groups_with_settings(&self) -> impl Iterator<Item = &String> {
        self.groups.keys()
    }

    /// Fails with the error that this change to a group's settings would get.
    pub fn could_alter_group(&self, change: &Stored) -> Result<()> {
        self.require_level(FormatLevel::TWO, "a group's setting")?;
        self.clone().alter_group(change)
    }

    pub(super) fn alter_group(&mut self, Stored { group, settings }: &Stored) -> Result<()> {
        let altered = self.group_settings(group).altered(settings.iter().map(|it| (&*it.key, &*it.value)))?;
        if altered.overrides.is_empty() {
            self.groups.remove(group);
        } else if self.groups.len() < MAX_GROUPS_WITH_SETTINGS || self.groups.contains_key(group) {
            self.groups.insert(group.clone(), Arc::new(altered));
        } else {
            let why = format!("at most {MAX_GROUPS_WITH_SETTINGS} groups have settings; remove those of unused groups");
            return Err(ErrorKind::Conflict.error(why));
        }
        Ok(())
    }

    pub(super) fn stored_groups(&self) -> Vec<Stored> {
        let groups = self.groups.iter();
        groups.map(|(group, it)| Stored { group: group.clone(), settings: to_settings(&it.overrides) }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(group: &str, value: &str) -> Stored {
        Stored { group: group.to_owned(), settings: to_settings(&[("share.key.ordered".into(), value.into())].into()) }
    }

    #[test]
    fn settings_survive_a_snapshot_and_a_full_table_has_room_again_once_a_group_has_none() {
        let mut metadata = Metadata::default();
        (0..MAX_GROUPS_WITH_SETTINGS).for_each(|n| metadata.alter_group(&change(&n.to_string(), "true")).unwrap());
        assert_eq!(metadata.alter_group(&change("a", "true")).unwrap_err().kind(), ErrorKind::Conflict);
        metadata.alter_group(&change("0", "")).unwrap();
        metadata.alter_group(&change("a", "true")).unwrap();

        let restored = Metadata::from_stored(metadata.to_stored()).unwrap();
        assert_eq!(["a", "0"].map(|group| restored.group_settings(group).sharing.is_key_ordered), [true, false]);
    }
}
