-- Shows what follows the BTH of an XRC packet, which Wireshark leaves undecoded. It is printed by
-- `ferrule dissector xrc`.
-- SPDX-License-Identifier: MIT OR Apache-2.0

local FIRST_OPCODE, BTH_LENGTH, ICRC_LENGTH = 0xa0, 12, 4

local xrc = Proto("xrc", "Extended Reliable Connection")
local bth = Field.new("infiniband.bth")
local udp_length = Field.new("udp.length")

-- The fields of each header: a name, a length, a label and a base.
local HEADERS = {
	XRCETH = { { "reserved", 1, "Reserved", base.HEX }, { "srq", 3, "XRC SRQ", base.HEX } },
	FETH = { { "flush", 4, "Selectivity and placement", base.HEX } },
	RETH = {
		{ "va", 8, "Virtual address", base.HEX },
		{ "rkey", 4, "Remote key", base.HEX },
		{ "length", 4, "DMA length", base.DEC },
	},
	AtomicETH = {
		{ "va", 8, "Virtual address", base.HEX },
		{ "rkey", 4, "Remote key", base.HEX },
		{ "swap_add", 8, "Swap or add data", base.DEC },
		{ "compare", 8, "Compare data", base.DEC },
	},
	AETH = { { "syndrome", 1, "Syndrome", base.HEX }, { "msn", 3, "MSN", base.DEC } },
	AtomicAckETH = { { "original", 8, "Original remote data", base.DEC } },
	ImmDt = { { "immediate", 4, "Immediate data", base.HEX } },
	IETH = { { "invalidate", 4, "Key to invalidate", base.HEX } },
}

-- By the opcode's low five bits: its name and its headers.
local OPERATIONS = {
	[0x00] = { "Send First", "XRCETH" },
	[0x01] = { "Send Middle", "XRCETH" },
	[0x02] = { "Send Last", "XRCETH" },
	[0x03] = { "Send Last with Immediate", "XRCETH ImmDt" },
	[0x04] = { "Send Only", "XRCETH" },
	[0x05] = { "Send Only with Immediate", "XRCETH ImmDt" },
	[0x06] = { "Write First", "XRCETH RETH" },
	[0x07] = { "Write Middle", "XRCETH" },
	[0x08] = { "Write Last", "XRCETH" },
	[0x09] = { "Write Last with Immediate", "XRCETH ImmDt" },
	[0x0a] = { "Write Only", "XRCETH RETH" },
	[0x0b] = { "Write Only with Immediate", "XRCETH RETH ImmDt" },
	[0x0c] = { "Read Request", "XRCETH RETH" },
	[0x0d] = { "Read Response First", "AETH" },
	[0x0e] = { "Read Response Middle", "" },
	[0x0f] = { "Read Response Last", "AETH" },
	[0x10] = { "Read Response Only", "AETH" },
	[0x11] = { "Acknowledge", "AETH" },
	[0x12] = { "Atomic Acknowledge", "AETH AtomicAckETH" },
	[0x13] = { "Compare and Swap", "XRCETH AtomicETH" },
	[0x14] = { "Fetch and Add", "XRCETH AtomicETH" },
	[0x16] = { "Send Last with Invalidate", "XRCETH IETH" },
	[0x17] = { "Send Only with Invalidate", "XRCETH IETH" },
	[0x1c] = { "Flush", "XRCETH FETH RETH" },
	[0x1d] = { "Atomic Write", "XRCETH RETH" },
}

local fields = { payload = ProtoField.bytes("xrc.payload", "Payload") }
for _, header in pairs(HEADERS) do
	for _, field in ipairs(header) do
		local name, length, label, number_base = table.unpack(field)
		local new = ProtoField["uint" .. 8 * length]
		fields[name] = fields[name] or new("xrc." .. name, label, number_base)
	end
end
xrc.fields = fields

function xrc.dissector(tvb, pinfo, tree)
	local start, udp = bth(), udp_length()
	local operation = start and udp and OPERATIONS[tvb(start.offset, 1):uint() - FIRST_OPCODE]
	if not operation then return end
	local at, padding = start.offset + BTH_LENGTH, math.floor(tvb(start.offset + 1, 1):uint() / 16) % 4
	-- A capture may have cut it off.
	local stop = math.min(udp.offset - 4 + udp.value - ICRC_LENGTH - padding, tvb:len())
	local info = ("XRC %s QP=0x%06x"):format(operation[1], tvb(start.offset + 5, 3):uint())
	local root = tree:add(xrc)
	for name in operation[2]:gmatch("%w+") do
		local header = root:add(name)
		for _, field in ipairs(HEADERS[name]) do
			if at + field[2] <= stop then
				header:add(fields[field[1]], tvb(at, field[2]))
				if field[1] == "srq" then info = info .. (" SRQ=0x%06x"):format(tvb(at, 3):uint()) end
			end
			at = at + field[2]
		end
	end
	if at < stop then root:add(fields.payload, tvb(at, stop - at)) end
	pinfo.cols.info = info
end

register_postdissector(xrc)
