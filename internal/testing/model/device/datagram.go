//go:build linux

package device

import (
	"net/netip"
	"slices"

	"github.com/ringlane/ringlane/internal/abi"
)

// headerRoom is the space for the network header at the start of each UD receive.
const headerRoom = 40

// sendDatagram delivers a datagram to whoever takes it. The sender never learns of a loss.
func (q *qp) sendDatagram(w *wqe, payload buffer) syndrome {
	dev, av := q.ctx.dev, &w.av
	source, ok := q.ctx.card.gidAt(av.sourceIndex)
	if !ok || source.addr.Is4() != av.destination.Is4() {
		return localOperationError
	}
	roce := !q.ctx.card.InfiniBand
	if roce && source.kind == abi.IB_UVERBS_GID_TYPE_ROCE_V2 && av.sourcePort < 0xc000 {
		dev.fault("QP %#x sent from UDP port %d, outside the range of RoCE v2", q.number, av.sourcePort)
	}
	if roce && av.mac != macOf(av.destination) {
		dev.fault("QP %#x addressed a datagram for %v to Ethernet address %x", q.number, av.destination, av.mac)
	}
	if av.qkey&(1<<31) != 0 { // a controlled key stands for the sender's own
		av.qkey = q.attr.Qkey
	}

	size := payload.size()
	if size > mtuBytes(q.ctx.card.pathMTU()) {
		dev.counts.Dropped++
		return success
	}
	packet := append(networkHeader(av, source, size, w.opcode == opSendImm), payload.inline...)
	if payload.inline == nil {
		packet = append(packet, make([]byte, size)...)
		if !payload.proc.read(packet[headerRoom:], payload.extents...) {
			return localProtectionError
		}
	}
	c := arrival(w, uint64(len(packet)))
	c.sourceQP, c.hasGRH = q.number, true

	receivers := dev.receiversOf(av.destination, av.qpn)
	if len(receivers) == 0 {
		dev.counts.Dropped++
	}
	for _, r := range receivers {
		if !q.reaches(r) || !r.takeDatagram(av.qkey, packet, c) {
			dev.counts.Dropped++
		}
	}
	return success
}

func (d *device) receiversOf(addr netip.Addr, qpn uint32) []*qp {
	switch q := d.qps[qpn]; {
	case addr.IsMulticast() && qpn == multicastQPN:
		return slices.DeleteFunc(slices.Clone(d.groups[addr]), func(r *qp) bool { return r.ctx.card.dropped[addr] })
	case q != nil && q.kind == ud && d.cardWith(addr) == q.ctx.card:
		return []*qp{q}
	}
	return nil
}

func (q *qp) takeDatagram(qkey uint32, packet []byte, c completion) bool {
	if !q.receiving() || qkey != q.attr.Qkey {
		return false
	}
	r, ok := q.takeReceive()
	if ok {
		c.syndrome = q.scatter(r, buffer{inline: packet})
		q.completeReceive(r, c)
	}
	return ok
}

// networkHeader returns the first bytes of a UD receive: an IPv6 header or GRH,
// or an IPv4 header in the second half.
func networkHeader(av *addressVector, source gid, payload uint64, immediate bool) []byte {
	const udp, nextIsBTH = 17, 0x1b
	length := uint16(12 + 8 + (payload+3)&^3 + 4) // transport headers, padded payload and CRC
	if immediate {
		length += 4
	}
	protocol := uint8(nextIsBTH)
	if source.kind == abi.IB_UVERBS_GID_TYPE_ROCE_V2 {
		protocol, length = udp, length+8
	}
	b := make([]byte, headerRoom, headerRoom+payload)
	from, to := source.addr.As16(), av.destination.As16()
	if protocol != udp || !source.addr.Is4() {
		be.PutUint32(b, 6<<28|uint32(av.trafficClass)<<20|av.flowLabel)
		be.PutUint16(b[4:], length)
		b[6], b[7] = protocol, av.hopLimit
		copy(b[8:], from[:])
		copy(b[24:], to[:])
		return b
	}
	ip := b[20:]
	ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, av.trafficClass, 0x40, av.hopLimit, udp
	be.PutUint16(ip[2:], 20+length)
	copy(ip[12:], from[12:])
	copy(ip[16:], to[12:])
	var sum uint32
	for i := 0; i < len(ip); i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum>>16 + sum&0xffff
	be.PutUint16(ip[10:], ^uint16(sum>>16+sum))
	return b
}
