//go:build !linux

package udp

import (
	"errors"
	"net"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/datagram"
)

type batches struct{}

// ReadBatch receives one datagram.
func (l *Link) ReadBatch(ps []datagram.Packet) (int, error) {
	p, err := l.Read(ps[0].Data[:cap(ps[0].Data)])
	if err != nil {
		return 0, err
	}
	ps[0] = p
	return 1, nil
}

// WriteBatch sends the datagrams one by one.
func (l *Link) WriteBatch(ps []datagram.Packet) (int, error) {
	for i, p := range ps {
		if err := l.Write(p.Data, datagram.Unmap(p.Addr)); err != nil {
			return i, err
		}
	}
	return len(ps), nil
}

func configureSystem(socket, bool, bool) error { return nil }

func drops(syscall.RawConn) (uint64, error) { return 0, errors.ErrUnsupported }

func routeMTU(*net.UDPConn, bool) (int, error) { return 0, errors.ErrUnsupported }

func copyRouting(_, _ socket) error { return nil }
