//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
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
	switch {
	case v.Link == "net-tcp", v.Test == plainDialTest:
		return net.Listen("tcp", v.address.String())
	case v.Link == "net-unix":
		return net.Listen("unix", "@ringlane-bench-"+rand.Text())
	}
	lc := transport.ListenConfig{Options: v.options()}
	return lc.Listen(v.ctx, v.network(), v.address.String())
}

func (s spec) network() string {
	if s.Link == autoLink {
		return "tcp"
	}
	return s.Link
}

// options are the defaults, except that the tcp link must not find a faster one.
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
		c, err = d.DialContext(t.ctx, t.network(), t.address)
	}
	if err != nil {
		return nil, unavailable{withCure(err)}
	}
	return c.(stream), nil
}

func withCure(err error) error {
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%w (lower -conns, or raise ulimit -Hn)", err)
	}
	return err
}

// checkLinks keeps a figure from being filed under a link that did not carry it. A connection can
// change its link, so this comes after the timed part. For the auto link it records the choice.
func (t *trial) checkLinks(conns ...stream) error {
	var used []string
	for _, c := range conns {
		if ours, ok := c.(*transport.Conn); ok && !slices.Contains(used, ours.Link().String()) {
			used = append(used, ours.Link().String())
		}
	}
	slices.Sort(used)
	if via := strings.Join(used, "+"); t.Link == autoLink {
		t.sample.Via = via
	} else if via != "" && via != t.Link {
		return fmt.Errorf("the connections ended on %s, not on %s", via, t.Link)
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
	if err := f(conns); err != nil {
		return err
	}
	return t.checkLinks(conns...)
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
