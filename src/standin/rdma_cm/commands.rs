//! Each command: its arguments converted, its id found, and its answer written.

use super::acks::Acks;
use super::attributes::{self, QKEY};
use super::channel::{Channel, Mailbox};
use super::event::{self, Pending};
use super::id::{Id, Stage};
use super::request::{Request, rdma_ucm_write_cm_event, read_address};
use super::{Outcome, Table, find};
use crate::abi::sys::*;
use crate::host::{Result, bail, ensure, error};
use crate::transport::cm::{Event, Manager, Offer};
use crate::verbs::QpType;
use crate::wire::cm::reason;
use crate::wire::roce::Qpn;
use std::net::SocketAddr;
use std::sync::Arc;

const WRITE_CM_EVENT: u32 = 24;

/// An id's place in a multicast group. The packets come once librdmacm attaches its QP.
pub struct Membership {
    pub mailbox: Arc<Mailbox>,
    uid: u64,
    events_reported: u32,
}

impl Request<'_> {
    /// What the program called, for messages.
    pub fn call(&self) -> &'static str {
        match self.command {
            RDMA_USER_CM_CMD_CREATE_ID => "rdma_create_id",
            RDMA_USER_CM_CMD_DESTROY_ID => "rdma_destroy_id",
            RDMA_USER_CM_CMD_BIND_IP | RDMA_USER_CM_CMD_BIND => "rdma_bind_addr",
            RDMA_USER_CM_CMD_RESOLVE_IP => "rdma_resolve_addr",
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => "rdma_resolve_route",
            RDMA_USER_CM_CMD_CONNECT => "rdma_connect",
            RDMA_USER_CM_CMD_LISTEN => "rdma_listen",
            RDMA_USER_CM_CMD_ACCEPT => "rdma_accept",
            RDMA_USER_CM_CMD_REJECT => "rdma_reject",
            RDMA_USER_CM_CMD_DISCONNECT => "rdma_disconnect",
            RDMA_USER_CM_CMD_INIT_QP_ATTR => "rdma_init_qp_attr",
            RDMA_USER_CM_CMD_GET_EVENT => "rdma_get_cm_event",
            RDMA_USER_CM_CMD_SET_OPTION => "rdma_set_option",
            RDMA_USER_CM_CMD_NOTIFY => "rdma_notify",
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => "rdma_join_multicast",
            RDMA_USER_CM_CMD_LEAVE_MCAST => "rdma_leave_multicast",
            RDMA_USER_CM_CMD_MIGRATE_ID => "rdma_migrate_id",
            _ => "rdma_cm",
        }
    }
}

impl Table {
    /// Whether the command would take back an event that another thread is about to read.
    pub(super) fn should_wait(&mut self, channel: &Arc<Channel>, request: &Request) -> bool {
        let mut call = Call { table: self, channel, request };
        request.command == RDMA_USER_CM_CMD_DESTROY_ID
            && call
                .id(request.input::<rdma_ucm_destroy_id>().id)
                .is_ok_and(|id| !id.mailbox.try_close())
    }

    /// What librdmacm waits for once the command has succeeded.
    pub(super) fn awaited_acks(&self, request: &Request) -> Option<Acks> {
        let handle = match request.command {
            RDMA_USER_CM_CMD_DESTROY_ID => request.input::<rdma_ucm_destroy_id>().id,
            RDMA_USER_CM_CMD_MIGRATE_ID => request.input::<rdma_ucm_migrate_id>().id,
            _ => return None,
        };
        let &Id { uid, events_reported, .. } = self.ids.get(handle as usize)?;
        Some(Acks { handle, uid, events_reported })
    }

    pub(super) fn execute(&mut self, channel: &Arc<Channel>, request: &Request) -> Result<Outcome> {
        let mut call = Call { table: self, channel, request };
        match request.command {
            RDMA_USER_CM_CMD_GET_EVENT => return call.get_event(request.input()),
            RDMA_USER_CM_CMD_CREATE_ID => call.create_id(request.input()),
            RDMA_USER_CM_CMD_DESTROY_ID => call.destroy_id(request.input()),
            RDMA_USER_CM_CMD_MIGRATE_ID => call.migrate_id(request.input()),
            RDMA_USER_CM_CMD_BIND_IP => call.bind(request.input()),
            RDMA_USER_CM_CMD_RESOLVE_IP => call.resolve_address(request.input()),
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
                call.id(request.input::<rdma_ucm_resolve_route>().id)?.resolve_route()
            }
            RDMA_USER_CM_CMD_QUERY_ROUTE => call.query_route(request.input()),
            RDMA_USER_CM_CMD_INIT_QP_ATTR => call.init_qp_attr(request.input()),
            RDMA_USER_CM_CMD_LISTEN => call.id(request.input::<rdma_ucm_listen>().id)?.listen(),
            RDMA_USER_CM_CMD_CONNECT => call.connect(&request.input()),
            RDMA_USER_CM_CMD_ACCEPT => call.accept(&request.input()),
            RDMA_USER_CM_CMD_REJECT => call.reject(&request.input()),
            RDMA_USER_CM_CMD_DISCONNECT => call
                .id(request.input::<rdma_ucm_disconnect>().id)?
                .with_connection(Manager::disconnect),
            RDMA_USER_CM_CMD_NOTIFY => call.notify(request.input()),
            RDMA_USER_CM_CMD_SET_OPTION => call.set_option(request.input()),
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => call.join(request.input()),
            RDMA_USER_CM_CMD_LEAVE_MCAST => call.leave(request.input()),
            WRITE_CM_EVENT => call.write_event(request.input()),
            // Librdmacm tries BIND with AF_IB first. Refused, it keeps to the commands above.
            command => Err(error!(EOPNOTSUPP, "command {command} is for AF_IB").expected()),
        }?;
        Ok(Outcome::Done)
    }
}

struct Call<'a> {
    table: &'a mut Table,
    channel: &'a Arc<Channel>,
    request: &'a Request<'a>,
}

impl Call<'_> {
    fn id(&mut self, handle: u32) -> Result<&mut Id> {
        let id = find(&mut self.table.ids, handle)?;
        ensure!(id.mailbox.is_in(self.channel), EINVAL, "id {handle} is on another channel");
        Ok(id)
    }

    fn create_id(&mut self, input: rdma_ucm_create_id) -> Result<()> {
        let output = self.request.output(input.response)?;
        let kind = match (input.ps.into(), input.qp_type.into()) {
            (RDMA_PS_TCP, _) | (RDMA_PS_IB, IBV_QPT_RC) => QpType::Rc,
            (RDMA_PS_UDP | RDMA_PS_IPOIB, _) | (RDMA_PS_IB, IBV_QPT_UD) => QpType::Ud,
            (RDMA_PS_IB, IBV_QPT_UC) => QpType::Uc,
            (RDMA_PS_IB, IBV_QPT_XRC_SEND) => QpType::XrcSend,
            (RDMA_PS_IB, IBV_QPT_XRC_RECV) => QpType::XrcRecv,
            (RDMA_PS_IB, other) => bail!(EOPNOTSUPP, "qp_type is {other}, not RC, UC, UD or XRC"),
            (other, _) => bail!(EINVAL, "{other:#x} is not a port space"),
        };
        let id = self.table.ids.vacant_key() as u32;
        self.table.ids.insert(Id::new(Mailbox::new(id, self.channel), input.uid, input.ps, kind));
        output.write(&rdma_ucm_create_id_resp { id });
        Ok(())
    }

    fn destroy_id(&mut self, input: rdma_ucm_destroy_id) -> Result<()> {
        let output = self.request.output(input.response)?;
        let id = self.id(input.id)?;
        id.mailbox.close();
        let events_reported = id.events_reported;
        self.table.groups.retain(|_, group| group.mailbox.handle != input.id);
        self.table.ids.remove(input.id as usize);
        self.channel.trim_tokens(self.request.fd);
        output.write(&rdma_ucm_destroy_id_resp { events_reported });
        Ok(())
    }

    fn migrate_id(&mut self, input: rdma_ucm_migrate_id) -> Result<()> {
        let (output, id) =
            (self.request.output(input.response)?, find(&mut self.table.ids, input.id)?);
        id.mailbox.migrate(self.channel, input.fd as _);
        output.write(&rdma_ucm_migrate_resp { events_reported: id.events_reported });
        Ok(())
    }

    fn get_event(&mut self, input: rdma_ucm_get_event) -> Result<Outcome> {
        let output = self.request.output(input.response)?;
        let Some((handle, event)) = self.channel.pop(self.request.fd) else {
            return Ok(Outcome::Wait);
        };
        let id = find(&mut self.table.ids, handle)?;
        id.events_reported = id.events_reported.wrapping_add(1);
        let mut answer = rdma_ucm_event_resp { uid: id.uid, id: handle, ..event.describe(id) };
        match event {
            Pending::Joined { handle, .. } => {
                let group = find(&mut self.table.groups, handle)?;
                group.events_reported += 1;
                (answer.uid, answer.id) = (group.uid, handle);
            }
            Pending::Connection(Event::Request { id, header, route, .. }) => {
                answer.id = self.table.ids.vacant_key() as u32;
                let mailbox = Mailbox::new(answer.id, self.channel);
                let child =
                    find(&mut self.table.ids, handle)?.offspring(mailbox, id, header, route);
                self.table.ids.insert(child);
            }
            _ => {}
        }
        output.write(&answer);
        Ok(Outcome::Done)
    }

    fn write_event(&mut self, input: rdma_ucm_write_cm_event) -> Result<()> {
        let rdma_ucm_write_cm_event { event, status, argument, .. } = input;
        let is_allowed = matches!(event, event::USER | event::INTERNAL);
        ensure!(is_allowed, EINVAL, "a program cannot make event {event}");
        self.id(input.id)?.mailbox.post(Pending::Plain { event, status: status as i32, argument });
        Ok(())
    }

    fn bind(&mut self, input: rdma_ucm_bind_ip) -> Result<()> {
        self.id(input.id)?.bind(address(&input.addr)?)
    }

    fn resolve_address(&mut self, input: rdma_ucm_resolve_ip) -> Result<()> {
        self.id(input.id)?.resolve_address(read_address(&input.src_addr), address(&input.dst_addr)?)
    }

    fn query_route(&mut self, input: rdma_ucm_query) -> Result<()> {
        self.request.output(input.response)?.write(&attributes::route(self.id(input.id)?));
        Ok(())
    }

    fn init_qp_attr(&mut self, input: rdma_ucm_init_qp_attr) -> Result<()> {
        let output = self.request.output(input.response)?;
        output.write(&attributes::qp(self.id(input.id)?, input.qp_state)?);
        Ok(())
    }

    fn connect(&mut self, input: &rdma_ucm_connect) -> Result<()> {
        ensure!(input.conn_param.valid != 0, EINVAL, "there are no connection parameters");
        let id = self.id(input.id)?;
        id.connect(&offer(id.kind, &input.conn_param))
    }

    /// Without parameters, it is the side that connects which accepts the answer.
    fn accept(&mut self, input: &rdma_ucm_accept) -> Result<()> {
        let id = self.id(input.id)?;
        match input.conn_param.valid {
            0 => id.with_connection(Manager::confirm),
            _ => id.accept(input.uid, &offer(id.kind, &input.conn_param)),
        }
    }

    fn reject(&mut self, input: &rdma_ucm_reject) -> Result<()> {
        let reason = match input.reason.into() {
            0 => reason::CONSUMER,
            given @ (reason::CONSUMER | reason::VENDOR_OPTION) => given,
            other => bail!(EINVAL, "a program cannot reject for reason {other}"),
        };
        self.id(input.id)?.reject(reason, &input.private_data[..input.private_data_len.into()])
    }

    fn notify(&mut self, input: rdma_ucm_notify) -> Result<()> {
        let rdma_ucm_notify { id, event } = input;
        ensure!(event == IBV_EVENT_COMM_EST, EINVAL, "event {event} is not IBV_EVENT_COMM_EST");
        self.id(id)?.with_connection(Manager::establish)
    }

    fn set_option(&mut self, input: rdma_ucm_set_option) -> Result<()> {
        let (request, id) = (self.request, self.id(input.id)?);
        match (input.level, input.optname) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.options.traffic_class = request.option()?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                let reuse = request.option::<i32>()? != 0;
                let is_in_time = id.stage == Stage::Idle || (reuse && id.stage != Stage::Listening);
                ensure!(is_in_time, EINVAL, "it is too late for RDMA_OPTION_ID_REUSEADDR");
                id.options.reuse_address = reuse;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                let is_in_time = matches!(id.stage, Stage::Idle | Stage::Bound);
                ensure!(is_in_time, EINVAL, "it is too late for RDMA_OPTION_ID_AFONLY");
                id.options.one_family_only = Some(request.option::<i32>()? != 0);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                let timeout: u8 = request.option()?;
                ensure!(id.kind.sends_as_rc(), EINVAL, "only RC and XRC_SEND have an ACK time-out");
                ensure!(timeout < 32, EINVAL, "the ACK time-out is {timeout}; the most is 31");
                id.options.ack_timeout = Some(timeout);
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
                bail!(EOPNOTSUPP, "RoCE has no path records to set; use rdma_resolve_route")
            }
            (level, name) => bail!(ENOSYS, "level {level} has no option {name}"),
        }
        Ok(())
    }

    fn join(&mut self, input: rdma_ucm_join_ip_mcast) -> Result<()> {
        let (output, id) = (self.request.output(input.response)?, self.id(input.id)?);
        let group = address(&input.addr)?.ip().to_canonical();
        id.device_addr()?;
        ensure!(id.kind == QpType::Ud, EINVAL, "only a UD id can join a group");
        let stage = id.stage;
        ensure!(matches!(stage, Stage::Bound | Stage::AddressResolved), EINVAL, "it is {stage:?}");
        ensure!(group.is_multicast(), EINVAL, "{group} is not a multicast address");

        let (mailbox, handle) = (id.mailbox.clone(), self.table.groups.vacant_key() as u32);
        mailbox.post(Pending::Joined { handle, group });
        self.table.groups.insert(Membership { mailbox, uid: input.uid, events_reported: 0 });
        output.write(&rdma_ucm_create_id_resp { id: handle });
        Ok(())
    }

    fn leave(&mut self, input: rdma_ucm_destroy_id) -> Result<()> {
        let (output, group) =
            (self.request.output(input.response)?, find(&mut self.table.groups, input.id)?);
        ensure!(group.mailbox.is_in(self.channel), EINVAL, "the id is on another channel");
        output.write(&rdma_ucm_destroy_id_resp { events_reported: group.events_reported });
        group
            .mailbox
            .withdraw(|it| matches!(it, Pending::Joined { handle, .. } if *handle == input.id));
        self.channel.trim_tokens(self.request.fd);
        self.table.groups.remove(input.id as usize);
        Ok(())
    }
}

fn address(field: &sockaddr_in6) -> Result<SocketAddr> {
    let family = field.sin6_family;
    read_address(field).ok_or_else(|| error!(EINVAL, "address family {family} is not IPv4 or IPv6"))
}

fn offer(kind: QpType, param: &rdma_ucm_conn_param) -> Offer {
    const MOST_RETRIES: u8 = 7;
    Offer {
        kind,
        qpn: Qpn::new(param.qp_num),
        qkey: QKEY,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count.min(MOST_RETRIES),
        rnr_retry_count: param.rnr_retry_count.min(MOST_RETRIES),
        srq: param.srq != 0,
        private_data: param.private_data[..param.private_data_len.into()].to_vec(),
    }
}
