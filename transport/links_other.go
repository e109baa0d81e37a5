//go:build !linux

package transport

import (
	"context"
	"errors"
	"net"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

func needLinux() []*LinkError {
	err := reason.New(reason.Unsupported, "%w: it needs Linux (use the \"tcp\" network)", errors.ErrUnsupported)
	return []*LinkError{linkError(LinkSHM, err), linkError(LinkRDMA, err)}
}

func (s *settings) checkCores() error { return nil }

func (s *settings) dial(ctx context.Context, d *net.Dialer, address string) (*endpoint, error) {
	if !s.allowed[LinkTCP] {
		return nil, s.noLink(needLinux())
	}
	socket, err := s.dialTCP(ctx, d, address)
	if err != nil {
		return nil, err
	}
	e := tcpEndpoint(socket, nil)
	e.fallback = needLinux()
	return e, nil
}

func (l *Listener) listenPath(string) (handled bool, err error) {
	return !l.settings.allowed[LinkTCP], l.settings.noLink(needLinux())
}

func (l *Listener) addFastLinks() { l.fallback = needLinux() }
