//! Passing the memory of a user's XRC receive QPs from one process to the next.

use super::HostLinks;
use super::local_peer;
use super::message::Message;
use super::question::Question;
use crate::host::clock::{self, Time};
use crate::host::fd::Fd;
use crate::host::local::LocalSocket;
use crate::host::mapping::Mapping;
use crate::host::{Error, Result};
use crate::wire::SlotSet;

/// What we give to the other processes of the same user.
pub struct OfferedTable {
    user: u32,
    file: Fd,
}

impl HostLinks {
    /// See [`super::Links::share_xrc_table`].
    pub(super) fn find_xrc_table(
        &self,
        (user, members): (u32, SlotSet),
        len: usize,
        deadline: Time,
    ) -> Result<Option<Mapping>> {
        let found = match members.is_empty() {
            true => Mapping::create(c"ferrule-xrc", len),
            false => match self.ask_for_xrc_table(members, deadline) {
                Some(file) => Mapping::open(&file).map(|mapping| (mapping, file)),
                None => return Ok(None),
            },
        };
        let failed = |error| Error::system(&error, format_args!("no shared memory for XRC"));
        let (mapping, file) = found.map_err(failed)?;
        *self.xrc_table.lock() = Some(OfferedTable { user, file });
        Ok(Some(mapping))
    }

    fn ask_for_xrc_table(&self, members: SlotSet, deadline: Time) -> Option<Fd> {
        let question = Question::new(self.first_address(), members.iter(), Message::WantXrcTable);
        let answered = question.take_while(|_| clock::now() < deadline).flatten();
        answered.filter(local_peer::is_trusted).find_map(|it| it.receive(&mut [0; 8]).ok()?.1.pop())
    }

    pub(super) fn give_xrc_table(&self, caller: &LocalSocket) {
        let offered = self.xrc_table.lock();
        let is_theirs = |it: &&OfferedTable| caller.peer().is_ok_and(|(_, user)| user == it.user);
        if let Some(OfferedTable { file, .. }) = offered.as_ref().filter(is_theirs) {
            let _ = Message::XrcTable.send(caller, &[file]);
        }
    }
}
