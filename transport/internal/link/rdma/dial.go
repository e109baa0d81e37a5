//go:build linux

package rdma

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
	"github.com/ringlane/ringlane/verbs"
)

// An Offer is a dialer's attempt to put RDMA beside a TCP connection that it is
// about to make. An RDMA port is open to any user, so the offer counts only
// once its secret has come back over that TCP connection.
//
// The dialer writes nothing to the socket. So whatever goes wrong, the socket
// can carry on as plain TCP, and the server sees one connection.
type Offer struct {
	Options
	From, To netip.AddrPort // of the TCP connection
	// Patience returns how long to wait for the next answer.
	Patience func() time.Duration

	nonce    [nonceSize]byte
	mayProve bool
	conn     *Conn
}

// Late returns the first bytes of a proof that may yet arrive on the socket
// after the offer has failed, or nil.
func (o *Offer) Late() []byte {
	if !o.mayProve {
		return nil
	}
	return o.nonce[:]
}

// Withdraw drops the RDMA connection, unless Confirm has returned it.
func (o *Offer) Withdraw() {
	if o.conn != nil {
		o.conn.abort()
		o.conn = nil
	}
}

// step runs one wait of the handshake.
func (o *Offer) step(ctx context.Context, what string, wait func(context.Context) error) error {
	patience := o.Patience()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := wait(ctx)
	if err != nil && ctx.Err() != nil {
		return reason.New(reason.Timeout, "no answer from %v in %v while %s: %w (check that the host has RDMA and that UDP port 4791 is open, or raise Options.HandshakeTimeout)",
			o.To, patience.Round(time.Millisecond), what, ctx.Err())
	}
	return err
}

// Make connects over RDMA. It comes before the TCP connection is made.
func (o *Offer) Make(ctx context.Context) error {
	_, _ = rand.Read(o.nonce[:]) // never fails
	mtu, err := o.connect(ctx, verbs.MTU4096)
	if mtu >= verbs.MTU256 {
		_, err = o.connect(ctx, mtu)
	}
	if err == nil {
		if err = o.step(ctx, "sending a full-sized packet", o.conn.link.probe); err != nil {
			o.Withdraw()
		}
	}
	return classify(err)
}

// connect makes one request. If the listener's port has a smaller MTU than
// ours, it returns that.
func (o *Offer) connect(ctx context.Context, maxMTU verbs.MTU) (smaller verbs.MTU, err error) {
	id, err := newID(nil)
	if err != nil {
		return 0, err
	}
	mtu, err := o.resolve(ctx, id)
	if err != nil {
		closeID(id)
		return 0, err
	}
	mtu = min(mtu, maxMTU)
	l, err := newLink(id, o.Options, mtu, func(error) {})
	if err != nil {
		return 0, err
	}
	request := l.hello(mtu)
	request.port, request.nonce = o.From.Port(), o.nonce

	var peer cm.Peer
	o.mayProve = true
	err = o.step(ctx, "connecting", func(ctx context.Context) (err error) {
		peer, err = id.Connect(ctx, l.params(request.encode(requestMagic), maxReads, maxReads))
		return err
	})
	if err == nil {
		err = o.open(l, peer)
	}
	if err == nil {
		return 0, nil
	}
	l.discard()
	if rejection, ok := errors.AsType[*cm.RejectError](err); ok {
		o.mayProve = false
		if rejection.Reason == cm.RejectConsumer {
			return parseRejection(rejection.PrivateData)
		}
		return 0, reason.New(reason.Peer, "%w (the server needs transport.Listen or transport.Wrap, and a usable RDMA device)", err)
	}
	return 0, err
}

// resolve finds the device and the path, and returns the port's MTU.
func (o *Offer) resolve(ctx context.Context, id *cm.ID) (verbs.MTU, error) {
	if err := o.step(ctx, "resolving its address", func(ctx context.Context) error {
		return id.Resolve(ctx, cm.IP(netip.AddrPortFrom(o.From.Addr(), 0)), cm.IP(o.To))
	}); err != nil {
		return 0, err
	}
	device, err := id.Device()
	if err != nil {
		return 0, err
	}
	// The test runs once, so it may take longer than an answer.
	ctx, cancel := context.WithTimeout(ctx, 4*o.Patience())
	defer cancel()
	if err := checkDevice(ctx, device.Device(), o.Options); err != nil {
		return 0, err
	}
	port, err := device.QueryPort(id.Port())
	return port.ActiveMTU, err
}

func (o *Offer) open(l *link, peer cm.Peer) (err error) {
	reply, v := parseHello(peer.PrivateData, acceptMagic)
	if v == refusedVersion {
		return versionError(wire.Uint16(peer.PrivateData[4:]))
	}
	if v != accepted {
		return errStranger
	}
	_, depth := l.id.Negotiated()
	l.depth = int(depth)
	o.conn, err = l.open(reply)
	return err
}

// Confirm waits for the listener's proof on the socket, answers it, and
// returns the connection, which owns the socket from then on. After an error
// the socket has lost none of the application's bytes.
func (o *Offer) Confirm(ctx context.Context, socket *net.TCPConn) (*Conn, error) {
	defer o.Withdraw()
	var proof [ProofSize]byte
	err := o.step(ctx, "awaiting its proof over TCP", func(ctx context.Context) error {
		n, err := peek(ctx, socket, proof[:])
		if err == nil && (n < ProofSize || !bytes.HasPrefix(proof[:], o.nonce[:])) {
			if n == 0 { // the proof may lie before a reset
				return reason.New(reason.Peer, "%w: the TCP connection ended before the listener's proof (check that the server is running)", unix.ECONNRESET)
			}
			o.mayProve = false
			return reason.New(reason.Untrusted, "%w: the program on the RDMA port is not the one that TCP reaches (remove the proxy, or give them different ports)", unix.EACCES)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	o.mayProve = false
	if _, err := io.ReadFull(socket, proof[:]); err != nil {
		return nil, err
	}
	c := o.conn
	// If this process dies before its answer arrives, the listener takes the
	// socket for a plain one, and must find it reset rather than cleanly ended.
	_ = socket.SetLinger(0)
	watch, err := c.link.startWatch(socket)
	if err == nil {
		_, err = c.Write(proof[nonceSize:])
	}
	if err != nil {
		watch.Stop()
		_ = socket.SetLinger(-1)
		return nil, err
	}
	c.link.adopt(socket, watch)
	c.skipped[stream.Out], o.conn = nonceSize, nil
	return c, nil
}

// peek waits until the socket has bytes or has ended, and copies what is there.
func peek(ctx context.Context, socket *net.TCPConn, b []byte) (n int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = socket.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	err = raw.Read(func(fd uintptr) bool {
		// Asking poll first leaves a pending reset for the application to read.
		state := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		for {
			if _, err := unix.Poll(state, 0); !errors.Is(err, unix.EINTR) {
				break
			}
		}
		if state[0].Revents == unix.POLLIN {
			n, _, _ = unix.Recvfrom(int(fd), b, unix.MSG_PEEK)
		}
		return state[0].Revents != 0
	})
	if !stop() {
		<-interrupted
		_ = socket.SetReadDeadline(time.Time{})
	}
	return max(n, 0), err
}

// newID returns an id that holds a reference to eventChannel.
func newID(handler cm.Handler) (*cm.ID, error) {
	channel, err := eventChannel.Acquire()
	if err != nil {
		return nil, err
	}
	id, err := channel.NewID(cm.Config{Handler: handler})
	if err != nil {
		eventChannel.Release()
	}
	return id, err
}

func closeID(id *cm.ID) {
	_ = id.Close() // the kernel forgets the id whatever it reports
	eventChannel.Release()
}
