//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/transport"
)

// stream is what every stream link's connections can do.
type stream interface {
	net.Conn
	CloseWrite() error
}

func (v *service) listen() (net.Listener, error) {
	switch v.Link {
	case "net-tcp":
		return net.Listen("tcp", v.address.String())
	case "net-unix":
		return net.Listen("unix", "@ringlane-bench-"+rand.Text())
	}
	lc := transport.ListenConfig{Options: v.options()}
	return lc.Listen(v.ctx, v.Link, v.address.String())
}

// options are the defaults, but that the "tcp" network must not find a faster link.
func (s spec) options() transport.Options {
	if s.Link == "tcp" {
		return transport.Options{Links: []transport.Link{transport.LinkTCP}}
	}
	return transport.Options{}
}

func (t *trial) dial() (stream, error) {
	var c net.Conn
	var err error
	switch t.Link {
	case "net-tcp":
		c, err = new(net.Dialer).DialContext(t.ctx, "tcp", t.address)
	case "net-unix":
		c, err = new(net.Dialer).DialContext(t.ctx, "unix", t.address)
	default:
		d := transport.Dialer{Options: t.options()}
		c, err = d.DialContext(t.ctx, t.Link, t.address)
	}
	if err != nil {
		return nil, unavailable{withCure(err)}
	}
	if err := t.checkLink(c); err != nil {
		c.Close()
		return nil, err
	}
	return c.(stream), nil
}

func withCure(err error) error {
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%w (lower -conns, or raise ulimit -Hn)", err)
	}
	return err
}

// checkLink keeps a figure from being filed under a link that did not carry it.
func (s spec) checkLink(c net.Conn) error {
	if ours, ok := c.(*transport.Conn); ok && ours.Link().String() != s.Link {
		return fmt.Errorf("the connection is on %v, not on %s", ours.Link(), s.Link)
	}
	return nil
}

// withConns runs f with the trial's connections, and closes them before the next trial can begin.
func (t *trial) withConns(f func([]stream) error) error {
	var conns []stream
	closeAll := sync.OnceFunc(func() {
		for _, c := range conns {
			c.Close()
		}
	})
	defer closeAll()
	for range t.Conns {
		c, err := t.dial()
		if err != nil {
			return err
		}
		conns = append(conns, c)
	}
	defer context.AfterFunc(t.ctx, closeAll)()
	return f(conns)
}

// streamServer runs handle on each connection. The first failure ends the trial.
func streamServer(handle func(*service, net.Conn) error) func(*service) error {
	return func(v *service) error {
		l, err := v.listen()
		if err != nil {
			return err
		}
		defer l.Close()
		context.AfterFunc(v.ctx, func() { l.Close() })
		v.ready <- l.Addr().String()

		var wg sync.WaitGroup
		defer wg.Wait()
		// Each handler has a buffer. The dial test's next connection may overlap its last.
		slots := make(chan struct{}, 2*v.Conns)
		for {
			slots <- struct{}{}
			c, err := l.Accept()
			if err != nil {
				v.cancel(withCure(err))
				return nil
			}
			wg.Go(func() {
				defer func() { <-slots }()
				defer c.Close()
				defer context.AfterFunc(v.ctx, func() { c.Close() })()
				if err := handle(v, c); err != nil {
					v.cancel(err)
				}
			})
		}
	}
}
