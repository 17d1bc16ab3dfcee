//! Opening and closing a device, and polling its completion queues.

use super::cm::Cm;
use super::dispatch::Dispatcher;
use super::doorbells::Doorbells;
use super::notice::{Notice, Owner};
use super::{Engine, exit};
use crate::host::fork::{Generation, PerProcess};
use crate::host::interfaces::{self, Changes};
use crate::host::log::warning;
use crate::host::sync::Mutex;
use crate::host::thread::{self, NoCancel};
use crate::host::{self, Result, descriptors, error, settings};
use crate::link::Links;
use crate::transport::uet::Directory;
use crate::verbs::{Adapter, Completion, Cq};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

type Numbered = (usize, Weak<Device>);

/// The devices that this process has open.
pub(super) static OPEN: PerProcess<Mutex<Vec<Numbered>>> = PerProcess::new();

/// A device as this process has it open, however many contexts that is. Dropping the last
/// reference ends its thread and gives up its slot.
pub struct Device {
    pub(super) engine: Arc<Engine>,
    pub(super) next_qp: AtomicU32,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Device {
    /// `number` is an index into [`interfaces::devices`].
    pub fn open(number: usize) -> Result<Arc<Self>> {
        let _guard = NoCancel::begin();
        let mut open = OPEN.get().lock();
        open.retain(|(_, device)| device.strong_count() > 0);
        if let Some(device) =
            open.iter().rfind(|entry| entry.0 == number).and_then(|entry| entry.1.upgrade())
            && !device.engine.has_failed()
        {
            return Ok(device);
        }
        let device = Arc::new(Self::start(number)?);
        open.push((number, Arc::downgrade(&device)));
        exit::register();
        Ok(device)
    }

    fn start(number: usize) -> Result<Self> {
        let info = interfaces::devices().get(number);
        let (info, settings) =
            (info.ok_or_else(|| error!(ENODEV, "there is no device {number}"))?, settings::get());
        let earlier_losses = descriptors::losses();
        let links = Links::new(info, settings)?;
        let pdcs = Arc::new(Directory::new(links.slot, host::random() as u8));
        let engine = Arc::new(Engine {
            adapter: Adapter::new(info.clone(), settings.limits),
            dispatcher: Mutex::new(Dispatcher::new(&pdcs)),
            doorbells: Doorbells::new(Owner::DOORBELLS),
            pdcs,
            pdc_shortage: Notice::new(Owner::Uet),
            cm: Cm::new(info, links.slot, settings),
            links,
            stations: Default::default(),
            budgets: Default::default(),
            groups: Default::default(),
            port: Default::default(),
            progress: Default::default(),
            farewell: Default::default(),
            earlier_losses,
        });
        let changes = Changes::subscribe().ok();
        engine.refresh_port();
        let worker = engine.clone();
        let thread = thread::spawn(&info.name, move || {
            // A panic loses the packets or timers at hand. Many mean that
            // something is broken for good.
            for _ in 0..16 {
                if catch_unwind(AssertUnwindSafe(|| worker.run(changes.as_ref()))).is_ok() {
                    return;
                }
            }
            warning!("the progress thread of {} keeps failing and stops", worker.adapter.info.name);
        })?;
        Ok(Self {
            engine,
            // At random, so that packets for the slot's last owner find no QP.
            next_qp: AtomicU32::new(host::random() as u32),
            thread: Some(thread),
            generation: Generation::current(),
        })
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.engine.adapter
    }

    pub(super) fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Whether an ancestor opened it. Then none of its objects may be used or dropped: their
    /// locks may be held by threads that this process does not have.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// Like [`Cq::poll`], but an empty CQ makes the caller receive.
    #[inline]
    pub fn poll(&self, cq: &Cq, limit: usize, take: impl FnMut(&Completion)) -> usize {
        if cq.backlog() == 0 {
            self.engine.assist(cq);
        }
        cq.poll(limit, take)
    }

    pub fn arm(&self, cq: &Cq, solicited_only: bool) {
        cq.arm(solicited_only);
        self.engine.progress.hand_over(&self.engine.links);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let (_guard, thread) = (NoCancel::begin(), self.thread.take());
        if self.is_inherited() {
            return std::mem::forget((thread, self.engine.clone()));
        }
        descriptors::verify_all();
        if !self.engine.has_failed() {
            self.engine.wind_down();
        }
        self.engine.progress.stop(&self.engine.links);
        // After a close that passed no hook, nothing can wake it.
        if *self.engine.links.bell.fd().raw() >= 0 {
            thread.map(JoinHandle::join);
        }
    }
}
