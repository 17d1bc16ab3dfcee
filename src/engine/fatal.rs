//! The end of a device whose descriptors the program has closed.

use super::Engine;
use crate::host::log::warning;
use crate::host::{Result, descriptors, ensure};
use crate::verbs::{AttrMask, Event, Qp, QpAttr, QpState};

impl Engine {
    pub(super) fn has_failed(&self) -> bool {
        descriptors::losses() != self.earlier_losses
    }

    pub(super) fn ensure_working(&self) -> Result<()> {
        let name = &self.adapter.info.name;
        ensure!(
            !self.has_failed(),
            EIO,
            "the program closed a descriptor of {name}; open it again"
        );
        Ok(())
    }

    /// Stops all traffic and flushes every QP, as a NIC's fatal error does.
    pub(super) fn fail(&self) {
        warning!(
            "the program closed a descriptor of {}, which stops working",
            self.adapter.info.name
        );
        self.links.tap.cut(true);
        self.port.raise(Event::DeviceFatal);
        let in_error = |qp: &Qp| {
            (qp.state() != QpState::Reset).then_some(QpAttr { state: QpState::Error, ..qp.attr })
        };
        let stations = self.stations.read().clone();
        for station in stations.roce.values() {
            station.run(self.visit(), |active| {
                if let Some(attr) = in_error(&active.roce.qp) {
                    active.roce.modify((attr, active.roce.qp.peer), AttrMask::STATE);
                }
            });
        }
        for station in stations.ru.values() {
            let mut ru = station.active.lock();
            let qps = ru.endpoint.qps().filter_map(|(key, it)| Some((key, in_error(&it.qp)?)));
            for (key, attr) in qps.collect::<Vec<_>>() {
                let _ = ru.modify_qp(self, key, &attr, AttrMask::STATE);
            }
        }
    }
}
