//! A page of an on-demand region goes at any point of a transfer.

use super::links::Conditions;
use super::process::{End, Kind, MEMORY, with_processes_of};
use super::scheduler::{self, any_time, one_in, one_of, random};
use crate::host::settings::Settings;
use crate::verbs::Status;
use std::time::Duration;

#[test]
fn a_transfer_ends_whole_or_with_the_error_of_the_side_that_has_the_hole() {
    super::for_each_seed(500, || {
        let (conditions, settings) = (Conditions::any(), Settings::default());
        with_processes_of((MEMORY, true), conditions, &settings, |processes @ [a, b]| {
            let ends = End::pair(one_of(&[Kind::Rc, Kind::Xrc, Kind::Ru, Kind::OrderedRu]), [a, b]);
            let (is_read, side, is_late) = (one_in(2), one_of(&[0, 1]), !one_in(4));
            let mut data =
                vec![0; random(|random| 1 + (random.usize(..MEMORY) >> random.u32(..16)))];
            random(|random| random.fill(&mut data));
            processes[usize::from(is_read)].host.write(0, &data);

            let paged = processes[side].host.paged.as_ref().unwrap();
            let hole = random(|random| random.usize(..data.len()));
            paged.set_hole(hole, !is_late);
            ends[0].transfer(0, is_read, data.len());
            scheduler::sleep(any_time(Duration::from_millis(1)));
            paged.set_hole(hole, true);
            let status = ends[0].next().status;
            paged.set_hole(hole, false);

            if is_late && status == Status::Success {
                assert!(processes[usize::from(!is_read)].host.read(0, data.len()) == data);
            } else if side == 0 {
                assert_eq!(status, Status::LocalProtection);
            } else {
                // A QP that has failed repeats no NAK, nor a response that was lost or overtaken.
                let may_be_lost = conditions.loss + conditions.reordering > 0.0
                    || a.port(|port| port.overflows > 0);
                let is_lost = may_be_lost && status == Status::RetryExceeded;
                assert!(status == Status::RemoteAccess || is_lost, "{status}");
            }
        });
    });
}
