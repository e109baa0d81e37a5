package transport

import (
	"context"
	"net"
	"net/netip"

	"github.com/ringlane/ringlane/transport/internal/fault"
)

type rdmaOffer struct{}

var errNoRDMA = fault.New(fault.Unsupported, "this build has no rdma link")

func (l *Listener) addRDMA(netip.AddrPort) error           { return errNoRDMA }
func (c *choice) offerRDMA(context.Context, *target) error { return errNoRDMA }
func (c *choice) withdrawOffers()                          {}
func (c *choice) confirmRDMA(context.Context, *target, *net.TCPConn) (*endpoint, error) {
	return nil, errNoRDMA
}
