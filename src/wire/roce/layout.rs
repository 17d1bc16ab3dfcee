//! Which extension headers each opcode has.

use super::{Extra, Opcode, Operation, Position, Service};

bitflags::bitflags! {
    /// In the order in which they follow the BTH.
    #[derive(Clone, Copy)]
    pub struct Layout: u16 {
        const XRCETH = 1 << 0;
        const DETH = 1 << 1;
        const FETH = 1 << 2;
        const RETH = 1 << 3;
        const ATOMIC_ETH = 1 << 4;
        const AETH = 1 << 5;
        const ATOMIC_ACK_ETH = 1 << 6;
        const EXTRA = 1 << 7;
        /// A notification's 16 reserved bytes. A marked one has its sender's QP number in the last four.
        const RESERVED = 1 << 8;
    }
}

static BY_CODE: [Layout; 256] = {
    let (mut table, mut code) = ([Layout::empty(); 256], 0);
    while code < table.len() {
        if let Some(opcode) = Opcode::decode(code as u8) {
            table[code] = Layout::for_opcode(opcode);
        }
        code += 1;
    }
    table
};

impl Layout {
    #[inline(always)]
    pub fn of(code: u8) -> Self {
        BY_CODE[usize::from(code)]
    }

    const fn for_opcode(opcode @ Opcode { service, operation, position, extra }: Opcode) -> Self {
        use Operation::*;
        let of_operation = match (operation, position) {
            (Write | Read | AtomicWrite, Position::First | Position::Only) => Self::RETH,
            (Flush, _) => Self::FETH.union(Self::RETH),
            (CompareSwap | FetchAdd, _) => Self::ATOMIC_ETH,
            (Send | Write | Read | AtomicWrite, _) | (ReadResponse, Position::Middle) => {
                Self::empty()
            }
            (ReadResponse | Ack, _) => Self::AETH,
            (AtomicAck, _) => Self::AETH.union(Self::ATOMIC_ACK_ETH),
            (Notification, _) => Self::RESERVED,
        };
        let of_service = match service {
            Service::Ud => Self::DETH,
            Service::Xrc if opcode.names_srq() => Self::XRCETH,
            _ => Self::empty(),
        };
        let of_extra = if matches!(extra, Extra::None) { Self::empty() } else { Self::EXTRA };
        of_operation.union(of_service).union(of_extra)
    }
}
