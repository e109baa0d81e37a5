//go:build linux

package verbs

import (
	"encoding/binary"
	"io"

	"github.com/ringlane/ringlane/verbs/provider"
)

// An AH is an address handle: the path that a datagram takes. It must stay open
// until the sends that use it have completed.
type AH struct {
	av provider.AV

	life life
	ctx  *Context
	p    io.Closer
	attr AHAttr
}

// CreateAH creates an address handle. On RoCE the kernel finds the neighbour's
// MAC address, which can take a second if it does not answer.
func (pd *PD) CreateAH(attr AHAttr) (*AH, error) {
	op := "create address handle for " + attr.DGID.Addr().String()
	c := pd.ctx
	port, err := c.QueryPort(attr.Port)
	if err != nil {
		return nil, err
	}
	if err := checkBounds(op, bound{"SL", int(attr.SL), 0, 15}, bound{"FlowLabel", int(attr.FlowLabel), 0, 1<<20 - 1}); err != nil {
		return nil, err
	}
	cfg := provider.AHConfig{Attr: attr, LinkLayer: port.LinkLayer}
	if attr.Global {
		source, err := c.QueryGID(attr.Port, int(attr.SGIDIndex))
		if err != nil {
			return nil, err
		}
		cfg.GIDType = source.Type
	} else if port.LinkLayer == Ethernet || port.GRHRequired {
		return nil, invalid(op, "this port needs a Global path")
	}
	ah := &AH{ctx: c, attr: attr}
	err = c.create(&ah.life, "address handle", func() (err error) {
		ah.p, err = pd.p.CreateAH(cfg, &ah.av)
		return c.wrap(op, err)
	}, &pd.life)
	if err != nil {
		return nil, err
	}
	ah.av.PD.Store(uint64(pd.token))
	return ah, nil
}

// CreateAHFromWC creates an address handle for answering a datagram; see
// [Context.ReplyPath]. The answer goes to queue pair wc.SrcQPN.
func (pd *PD) CreateAHFromWC(wc *WC, buf []byte, port uint8) (*AH, error) {
	attr, err := pd.ctx.ReplyPath(wc, buf, port)
	if err != nil {
		return nil, err
	}
	return pd.CreateAH(attr)
}

// Attr returns the path that the handle was made for.
func (ah *AH) Attr() AHAttr { return ah.attr }

// Dest returns the destination of datagrams for a queue pair at the end of the path.
func (ah *AH) Dest(qpn, qkey uint32) Dest { return Dest{AV: &ah.av, QPN: qpn, QKey: qkey} }

// Close destroys the handle. Posts refuse its destinations from then on.
func (ah *AH) Close() error {
	return ah.life.end(func() error {
		pd := ah.av.PD.Swap(0)
		err := ah.p.Close()
		if err != nil {
			ah.av.PD.Store(pd)
		}
		return ah.ctx.wrap("destroy address handle", err)
	})
}

// A GRH is the routing header of a received datagram.
type GRH struct {
	Src, Dst     GID
	FlowLabel    uint32
	TrafficClass uint8
	HopLimit     uint8
	RoCEv2       bool // it is an IPv4 or IPv6 header, not InfiniBand's own
}

// ParseGRH decodes the first [GRHSize] bytes of a UD receive buffer, whose
// completion had [WCHasGRH]. It does not allocate unless it fails.
func ParseGRH(buf []byte) (GRH, error) {
	const protocolUDP = 17
	if len(buf) < GRHSize {
		return GRH{}, invalid("parse routing header", "it has %d bytes, not %d", len(buf), GRHSize)
	}
	// An IPv4 header fills the second half and leaves the first undefined, so that
	// may look like IPv6; the checksum decides then. It cannot decide alone,
	// because Soft-RoCE leaves it out on loopback, where it zeroes the first half.
	ip4, looksIPv6 := buf[20:GRHSize], buf[0]>>4 == 6
	switch {
	case ip4[0] == 0x45 && (!looksIPv6 || ip4[9] == protocolUDP && checksumHolds(ip4)):
		return GRH{Src: mapped(ip4[12:]), Dst: mapped(ip4[16:]), TrafficClass: ip4[1], HopLimit: ip4[8], RoCEv2: true}, nil
	case looksIPv6:
		word := binary.BigEndian.Uint32(buf)
		return GRH{
			Src: GID(buf[8:]), Dst: GID(buf[24:]), FlowLabel: word & (1<<20 - 1), TrafficClass: uint8(word >> 20),
			HopLimit: buf[7], RoCEv2: buf[6] == protocolUDP,
		}, nil
	}
	return GRH{}, invalid("parse routing header", "it is neither IPv4 nor IPv6; pass the receive buffer from its first byte")
}

func mapped(ip []byte) GID {
	return GID{10: 0xff, 11: 0xff, 12: ip[0], 13: ip[1], 14: ip[2], 15: ip[3]}
}

func checksumHolds(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}

// ReplyPath returns the path back to the sender of a datagram. wc is its
// completion, buf its receive buffer from the first byte, and port where it
// arrived. The reply comes from the address that the datagram was sent to, or
// from one like the sender's if that was a multicast group.
func (c *Context) ReplyPath(wc *WC, buf []byte, port uint8) (AHAttr, error) {
	const op = "find reply path"
	if wc.Status != Success || wc.Op != WCRecv {
		return AHAttr{}, invalid(op, "the completion is not that of a received datagram")
	}
	attr := AHAttr{Port: port, DLID: wc.SLID, SL: wc.SL, PathBits: wc.PathBits}
	if wc.Flags&WCHasGRH == 0 {
		return attr, nil
	}
	h, err := ParseGRH(buf)
	if err != nil {
		return AHAttr{}, err
	}
	entries, err := c.GIDs()
	if err != nil {
		return AHAttr{}, err
	}
	sender, multicast := h.Src.Addr(), h.Dst.Addr().IsMulticast()
	if multicast {
		local, _ := c.LocalGIDs() // if they are unknown, any entry is better than none
		entries = append(local, entries...)
	}
	for _, e := range entries {
		own := e.GID.Addr()
		alike := own.Is4() == sender.Is4() && own.IsLinkLocalUnicast() == sender.IsLinkLocalUnicast()
		if e.Port == port && (e.Type == GIDTypeRoCEv2) == h.RoCEv2 && (e.GID == h.Dst || multicast && alike) {
			attr.Global, attr.DGID, attr.SGIDIndex = true, h.Src, uint8(e.Index)
			attr.HopLimit, attr.TrafficClass, attr.FlowLabel = 0xff, h.TrafficClass, h.FlowLabel
			return attr, nil
		}
	}
	return AHAttr{}, invalid(op, "port %d of %s has no GID that suits a datagram from %v to %v", port, c.device.Name, sender, h.Dst.Addr())
}
