//! The numbers of RU queue pairs, and a PD's hold on the PIDonFEP in them.

use crate::host::claim::{self, SignedClaim};
use crate::host::{self, Result, bail, ensure, error};
use crate::verbs::{Adapter, Qp};
use crate::wire::Slot;
use std::net::IpAddr;

const ABSOLUTE: u32 = 1 << 31;
const RESERVED: u32 = 0x7f00_0000;
/// How many values a PIDonFEP or a resource index can take.
const FIELD: u16 = 1 << 12;

/// A structured QP number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RuNumber(u32);

impl RuNumber {
    /// How many PIDonFEPs there are.
    pub const PIDS: u16 = FIELD;

    pub fn new(number: u32) -> Result<Self> {
        ensure!(number & RESERVED == 0, EINVAL, "QPN {number:#x} has reserved bits (30 to 24) set");
        Ok(Self(number))
    }

    pub fn from_parts(relative: bool, resource_index: u16, pid_on_fep: u16) -> Self {
        let fields = u32::from(resource_index % FIELD) << 12 | u32::from(pid_on_fep % FIELD);
        Self(if relative { fields } else { ABSOLUTE | fields })
    }

    /// The number of an RU QP.
    pub fn of(qp: &Qp) -> Self {
        Self(qp.number)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    /// Whether it has meaning only inside the job of its QP.
    pub fn is_relative(self) -> bool {
        self.0 & ABSOLUTE == 0
    }

    pub fn resource_index(self) -> u16 {
        (self.0 >> 12) as u16 % FIELD
    }

    pub fn pid_on_fep(self) -> u16 {
        self.0 as u16 % FIELD
    }
}

/// The name of the signed claim by which a process holds a PIDonFEP.
pub fn pid_claim(device: IpAddr, pid_on_fep: u16) -> String {
    claim::name(device, format_args!("pid/{pid_on_fep}"))
}

/// The PIDonFEP that a PD has from its first RU QP on. All numbers with it are the PD's, which
/// makes them unique on the device.
#[derive(Debug)]
pub(in crate::verbs) struct PidHold {
    pid: u16,
    last_index: u16,
    _claim: SignedClaim,
}

impl PidHold {
    fn take(adapter: &Adapter, pid: u16, slot: Slot) -> Result<Option<Self>> {
        let claim =
            SignedClaim::take(&*adapter.claims, &pid_claim(adapter.info.primary(), pid), slot)?;
        Ok(claim.map(|_claim| Self { pid, last_index: 0, _claim }))
    }

    /// Starts in the upper half, away from the ranks that programs choose for themselves.
    fn take_any(adapter: &Adapter, slot: Slot) -> Result<Self> {
        let start = FIELD / 2 + host::random() as u16 % (FIELD / 2);
        let mut pids = (0..FIELD).map(|step| (start + FIELD - step) % FIELD);
        let hold = pids.find_map(|pid| Self::take(adapter, pid, slot).transpose());
        hold.unwrap_or_else(|| bail!(ENOSPC, "every PIDonFEP of {} is taken", adapter.info.name))
    }

    fn give_free_number(&mut self, qp: &mut Qp, relative: bool) -> Result<()> {
        for _ in 0..FIELD {
            self.last_index = (self.last_index + 1) % FIELD;
            if qp.take_number(RuNumber::from_parts(relative, self.last_index, self.pid).get()) {
                return Ok(());
            }
        }
        bail!(ENOSPC, "the PD has a QP at each of its {FIELD} resource indices")
    }
}

#[cfg(any(test, fuzzing))]
impl crate::verbs::Pd {
    /// Lets one PD stand for those of several endpoints.
    pub fn forget_pid(&self) {
        *self.pid.lock() = None;
    }
}

/// Numbers an RU QP. `slot` is this process's. A number that we choose is relative if the QP has a job.
pub(super) fn assign(qp: &mut Qp, wanted: Option<u32>, has_job: bool, slot: Slot) -> Result<()> {
    let wanted = wanted.map(RuNumber::new).transpose()?;
    if let Some(RuNumber(number)) = wanted.filter(|number| number.is_relative() && !has_job) {
        bail!(EINVAL, "QPN {number:#x} is relative, which needs a job key; or set bit 31");
    }
    let pd = qp.pd.clone();
    let mut hold = pd.pid.lock();
    let hold = match (&mut *hold, wanted.map(RuNumber::pid_on_fep)) {
        (Some(hold), _) => hold,
        (empty, None) => empty.insert(PidHold::take_any(pd.adapter(), slot)?),
        (empty, Some(pid)) => {
            let name = &pd.adapter().info.name;
            let in_use = || error!(EADDRINUSE, "another PD on {name} holds PIDonFEP {pid}");
            empty.insert(PidHold::take(pd.adapter(), pid, slot)?.ok_or_else(in_use)?)
        }
    };
    let Some(number @ RuNumber(qpn)) = wanted else { return hold.give_free_number(qp, has_job) };
    let pid = hold.pid;
    ensure!(
        number.pid_on_fep() == pid,
        EINVAL,
        "QPN {qpn:#x} lacks PIDonFEP {pid}, which its PD has for life"
    );
    ensure!(qp.take_number(qpn), EADDRINUSE, "QPN {qpn:#x} is in use");
    Ok(())
}
