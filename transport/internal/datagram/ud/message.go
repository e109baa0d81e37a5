//go:build linux

package ud

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/datagram"
)

// WriteMsg sends b as UDP would with the control messages in oob.
func (l *Link) WriteMsg(b, oob []byte, to netip.AddrPort) error {
	size, err := segmentSize(oob)
	if err != nil {
		return err
	}
	if to = l.unalias(to); size == 0 || size >= len(b) {
		return l.Write(b, to)
	}
	var ps []datagram.Packet
	for segment := range slices.Chunk(b, size) {
		ps = append(ps, datagram.Packet{Data: segment, Addr: to})
	}
	_, err = l.WriteBatch(ps)
	return err
}

// segmentSize returns the value of UDP_SEGMENT, or 0. It ignores a traffic class, as a router may.
func segmentSize(oob []byte) (size int, err error) {
	messages, err := unix.ParseSocketControlMessage(oob)
	if err != nil {
		return 0, fmt.Errorf("%w: malformed control messages", err)
	}
	for _, m := range messages {
		switch h := m.Header; {
		case h.Level == unix.IPPROTO_UDP && h.Type == unix.UDP_SEGMENT && len(m.Data) == 2:
			size = int(binary.NativeEndian.Uint16(m.Data))
		case h.Level == unix.IPPROTO_IP && h.Type == unix.IP_TOS, h.Level == unix.IPPROTO_IPV6 && h.Type == unix.IPV6_TCLASS:
		default:
			return 0, fmt.Errorf(`%w: control message %d of level %d ("ud" takes UDP_SEGMENT, IP_TOS and IPV6_TCLASS)`, errors.ErrUnsupported, h.Type, h.Level)
		}
	}
	return size, nil
}
