// Package swap is laid over the standard library as net/http/internal/swap. It
// stands in for package net's Listen and Dial, and passes TCP to Ringlane if
// $SWAP_LOG names a file, where it notes the link of each dial, and for tcp the reason.
package swap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/ringlane/ringlane/transport"
)

var log, _ = os.OpenFile(os.Getenv("SWAP_LOG"), os.O_WRONLY|os.O_APPEND, 0)

func swapped(network string) bool { return log != nil && strings.HasPrefix(network, "tcp") }

// HalfCloser replaces *net.TCPConn where a test wants only its CloseWrite.
type HalfCloser interface{ CloseWrite() error }

// Listen replaces net.Listen.
func Listen(network, address string) (net.Listener, error) {
	if swapped(network) {
		return transport.Listen(network, address)
	}
	return net.Listen(network, address)
}

// Dial replaces net.Dial.
func Dial(network, address string) (net.Conn, error) { return new(Dialer).Dial(network, address) }

// Dialer replaces net.Dialer.
type Dialer struct{ Timeout, KeepAlive time.Duration }

// Dial is as for net.Dialer.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is as for net.Dialer.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if !swapped(network) {
		return (&net.Dialer{Timeout: d.Timeout, KeepAlive: d.KeepAlive}).DialContext(ctx, network, address)
	}
	c, err := (&transport.Dialer{Timeout: d.Timeout, KeepAlive: d.KeepAlive}).DialContext(ctx, network, address)
	if err == nil {
		note := c.(*transport.Conn).Link().String()
		if e, ok := errors.AsType[*transport.LinkError](c.(*transport.Conn).Fallback()); ok && note == "tcp" {
			note += ":" + string(e.Reason)
		}
		fmt.Fprintln(log, note)
	}
	return c, err
}
