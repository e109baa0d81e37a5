//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport"
)

// The peer of -report first sends this banner and its identity, as one line of
// JSON, and then echoes. Doctor sends nothing to a server that has not.
const (
	banner      = "ringlane doctor 1 "
	maxIdentity = 1 << 20
	maxClients  = 16
	maxVisit    = 10 * time.Minute
)

var errNotDoctor = errors.New(`the server is not "doctor -serve"`)

// An identity is what the peer of -report says about itself.
type identity struct {
	Kernel   string    `json:"kernel"`
	Versions *versions `json:"versions"`
	Devices  []device  `json:"devices"`
	Lacks    string    `json:"lacks,omitempty"` // why its listener offers no fast link, if so
	Seen     arrival   `json:"seen"`
}

// An arrival describes a connection's TCP handshake as the server saw it.
type arrival struct {
	From     string `json:"from"`
	HopLimit int    `json:"hop_limit"`
}

func arrivalOf(conn *transport.Conn) arrival {
	a := arrival{From: conn.RemoteAddr().String()}
	// Linux keeps the handshake's hop limit in the multicast option, which TCP has no use for.
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS
	if from, ok := conn.RemoteAddr().(*net.TCPAddr); ok && from.IP.To4() != nil {
		level, option = unix.IPPROTO_IP, unix.IP_MULTICAST_TTL
	}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { a.HopLimit, _ = unix.GetsockoptInt(int(fd), level, option) }) // 0 says that it is unknown
	}
	return a
}

// whyNoFastLink returns "" if the listener offers shm or rdma.
func whyNoFastLink(l *transport.Listener) string {
	err := l.Fallback()
	if parts, joined := err.(interface{ Unwrap() []error }); joined && len(parts.Unwrap()) == 2 {
		return err.Error()
	}
	return ""
}

// serve answers other doctors until ctx ends.
func serve(ctx context.Context, l net.Listener, self identity) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { l.Close() })
	for room := make(chan struct{}, maxClients); ; {
		room <- struct{}{}
		conn, err := l.Accept()
		if ctx.Err() != nil && err != nil {
			return nil
		} else if err != nil {
			return err
		}
		clients.Go(func() {
			defer func() { <-room }()
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			// The client reports whatever goes wrong.
			_ = conn.SetDeadline(time.Now().Add(maxVisit))
			self := self
			self.Seen, self.Lacks = arrivalOf(conn.(*transport.Conn)), whyNoFastLink(l.(*transport.Listener))
			hello, _ := json.Marshal(self) // it holds nothing that can fail
			if _, err := fmt.Fprintf(conn, "%s%s\n", banner, hello); err == nil {
				_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 4*blockSize))
			}
		})
	}
}

// serveBriefly serves within this process until stop is called.
func serveBriefly(ctx context.Context, address string) (stop func(), bound string, err error) {
	l, err := new(transport.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, "", err
	}
	ctx, cancel := context.WithCancel(ctx)
	var server sync.WaitGroup
	server.Go(func() { _ = serve(ctx, l, identity{}) }) // the dials report its failure
	return func() { cancel(); server.Wait() }, l.Addr().String(), nil
}

// dialDoctor connects to "doctor -serve".
func dialDoctor(ctx context.Context, d *transport.Dialer, address string) (*transport.Conn, *identity, error) {
	conn, err := d.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	peer, err := readIdentity(conn)
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return conn.(*transport.Conn), peer, nil
}

// readIdentity may read ahead, since the server says no more until it is spoken to.
func readIdentity(r io.Reader) (*identity, error) {
	line, err := bufio.NewReader(io.LimitReader(r, maxIdentity)).ReadString('\n')
	text, found := strings.CutPrefix(line, banner)
	peer := new(identity)
	if err != nil || !found || json.Unmarshal([]byte(text), peer) != nil {
		return nil, errNotDoctor
	}
	return peer, nil
}
