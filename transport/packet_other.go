//go:build !linux

package transport

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/ringlane/ringlane/transport/internal/datagram"
)

var errNoUD = fmt.Errorf(`%w: RDMA datagrams need Linux (use "udp")`, errors.ErrUnsupported)

func (*PacketConfig) listenUD(context.Context, string) (datagram.Link, error) { return nil, errNoUD }

func (*PacketConfig) listenMulticastUD(context.Context, netip.AddrPort) (datagram.Link, error) {
	return nil, errNoUD
}
