//! The layout of each message. "Local" and "remote" are as its sender sees them.

use super::fields::Field;
use super::{CommId, DATA_LEN, ServiceId};
use crate::wire::roce::{Pkey, Psn, Qpn};
use std::net::IpAddr;

/// Each field is given by its byte, its first bit in that byte and its width in bits. Private
/// data runs from the stated byte to the end.
macro_rules! messages {
    ($(
        $(#[$meaning:meta])*
        $name:ident = $attribute:literal, private data at $private:literal {
            $($(#[$note:meta])* $field:ident: $type:ty = $place:tt,)+
        }
    )+) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)+
            /// See [`super::Mad::probe`].
            Probe,
            ProbeAnswer { is_known: bool },
        }

        $(
            $(#[$meaning])*
            #[derive(Clone, Debug, PartialEq, Eq)]
            pub struct $name {
                $($(#[$note])* pub $field: $type,)+
                /// Its length is not sent: it arrives padded with zeros.
                pub private_data: Vec<u8>,
            }

            impl $name {
                pub const PRIVATE_LEN: usize = DATA_LEN - $private;
            }
        )+

        impl Message {
            pub(super) fn parse(attribute: u16, data: &[u8]) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$name($name {
                        $($field: (Field::new $place).get(data),)+
                        private_data: data[$private..].to_vec(),
                    })),)+
                    _ => None,
                }
            }

            /// Writes a message of the Send method, and returns its attribute id.
            pub(super) fn emit(&self, data: &mut [u8]) -> u16 {
                match self {
                    $(Self::$name(message) => {
                        $((Field::new $place).set(data, message.$field);)+
                        let private_data = &message.private_data;
                        data[$private..][..private_data.len()].copy_from_slice(private_data);
                        $attribute
                    })+
                    Self::Probe | Self::ProbeAnswer { .. } => unreachable!("not a Send"),
                }
            }
        }
    };
}

messages! {
    /// Asks for a connection. Times are exponents: 4.096 µs times two to that power.
    Req = 0x10, private data at 140 {
        local_id: CommId = (0, 0, 32),
        service: ServiceId = (8, 0, 64),
        guid: u64 = (16, 0, 64),
        qpn: Qpn = (32, 0, 24),
        responder_resources: u8 = (35, 0, 8),
        initiator_depth: u8 = (39, 0, 8),
        remote_response_time: u8 = (43, 0, 5),
        transport: u8 = (43, 5, 2),
        flow_control: bool = (43, 7, 1),
        /// The first PSN that the sender expects to receive.
        starting_psn: Psn = (44, 0, 24),
        local_response_time: u8 = (47, 0, 5),
        retry_count: u8 = (47, 5, 3),
        pkey: Pkey = (48, 0, 16),
        /// `enum ibv_mtu`
        mtu: u8 = (50, 0, 4),
        rnr_retry_count: u8 = (50, 5, 3),
        max_cm_retries: u8 = (51, 0, 4),
        srq: bool = (51, 4, 1),
        /// Not zero for XRC.
        extended_transport: u8 = (51, 5, 3),
        local_lid: u16 = (52, 0, 16),
        remote_lid: u16 = (54, 0, 16),
        local_gid: IpAddr = (56, 0, 128),
        remote_gid: IpAddr = (72, 0, 128),
        flow_label: u32 = (88, 0, 20),
        traffic_class: u8 = (92, 0, 8),
        hop_limit: u8 = (93, 0, 8),
        ack_timeout: u8 = (95, 0, 5),
    }

    /// Says that a message has arrived, and that its answer will take a while.
    Mra = 0x11, private data at 10 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        subject: u8 = (8, 0, 2),
        service_time: u8 = (9, 0, 5),
    }

    /// Refuses a connection, or gives up asking for one.
    Rej = 0x12, private data at 84 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        subject: u8 = (8, 0, 2),
        info_len: u8 = (9, 0, 7),
        reason: u16 = (10, 0, 16),
        /// The start of the additional information: the sender's GUID after a time-out.
        info: u64 = (12, 0, 64),
    }

    /// Accepts a connection.
    Rep = 0x13, private data at 36 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        qpn: Qpn = (12, 0, 24),
        /// In the place of the EE context. On XRC the QP number is here, and not above.
        xrc_qpn: Qpn = (16, 0, 24),
        /// The first PSN that the sender expects to receive.
        starting_psn: Psn = (20, 0, 24),
        responder_resources: u8 = (24, 0, 8),
        initiator_depth: u8 = (25, 0, 8),
        ack_delay: u8 = (26, 0, 5),
        flow_control: bool = (26, 7, 1),
        rnr_retry_count: u8 = (27, 0, 3),
        srq: bool = (27, 3, 1),
        guid: u64 = (28, 0, 64),
    }

    /// Ready to use: answers a [`Rep`].
    Rtu = 0x14, private data at 8 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
    }

    /// Ends a connection.
    Dreq = 0x15, private data at 12 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        remote_qpn: Qpn = (8, 0, 24),
    }

    /// Answers a [`Dreq`].
    Drep = 0x16, private data at 8 {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
    }

    /// Asks which UD queue pair provides a service.
    SidrReq = 0x17, private data at 16 {
        request_id: CommId = (0, 0, 32),
        pkey: Pkey = (4, 0, 16),
        service: ServiceId = (8, 0, 64),
    }

    /// Answers a [`SidrReq`].
    SidrRep = 0x18, private data at 96 {
        request_id: CommId = (0, 0, 32),
        status: u8 = (4, 0, 8),
        qpn: Qpn = (8, 0, 24),
        service: ServiceId = (12, 0, 64),
        qkey: u32 = (20, 0, 32),
    }
}

impl Req {
    /// Each with its extended transport.
    pub const TRANSPORT_RC: (u8, u8) = (0, 0);
    pub const TRANSPORT_UC: (u8, u8) = (1, 0);
    pub const TRANSPORT_XRC: (u8, u8) = (3, 1);
    /// RoCE has no LIDs.
    pub const PERMISSIVE_LID: u16 = 0xffff;
}

/// Which message an [`Mra`] or a [`Rej`] answers.
pub mod subject {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const NONE: u8 = 2;
}

/// The reasons of a [`Rej`] that we give (IBTA 12.6.7.2).
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMM_ID: u16 = 6;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

impl SidrRep {
    pub const VALID: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}
