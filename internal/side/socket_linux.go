package side

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxCallers bounds the connections to a host that have not sent a proof.
	// Any local process can make one.
	maxCallers = 8
	// sendTimeout bounds the wait for room in a socket whose reader has stopped.
	sendTimeout = 100 * time.Millisecond
)

var (
	errImpostor = fmt.Errorf("what answered does not hold the connection's secret: %w", unix.EACCES)
)

// A Socket passes memory files and wake-ups between two processes.
type Socket struct{ conn *net.UnixConn }

func (h *Host) listenSocket() (err error) {
	for _, name := range h.socketNames(&h.secret) {
		if h.listener, err = net.ListenUnix("unixpacket", &net.UnixAddr{Name: name}); err != nil {
			continue
		}
		if name[0] != '@' {
			_ = os.Chmod(name, 0o666) // for a peer of another user; the proof is what guards the socket
		}
		h.running.Go(h.acceptSockets)
		break
	}
	return err
}

func (h *Host) acceptSockets() {
	defer h.listener.Close()
	for {
		conn, err := h.listener.AcceptUnix()
		if err != nil {
			return
		}
		s := &Socket{conn}
		h.mu.Lock()
		if h.closed || len(h.callers) == maxCallers {
			s.Close()
		} else {
			h.callers[s] = struct{}{}
			h.running.Go(func() { h.admit(s) })
		}
		h.mu.Unlock()
	}
}

// admit makes s the host's socket if its first record is the guest's proof.
func (h *Host) admit(s *Socket) {
	_ = s.conn.SetReadDeadline(time.Now().Add(acceptTimeout)) // if the socket is closed, the read says so
	err := s.expect(h.secret.prove(roleGuest, nil))
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.callers, s)
	answer := h.secret.prove(roleHost, nil)
	if err != nil || h.closed || h.socket != nil || s.send(answer[:], nil) != nil {
		s.Close()
		return
	}
	h.socket = s
	_ = h.listener.Close()
	h.arrive()
}

// DialSocket connects to a host on shm.
func (g *Guest) DialSocket(ctx context.Context) (_ *Socket, err error) {
	var conn net.Conn
	for _, name := range g.socketNames(&g.host.secret) {
		if conn, err = new(net.Dialer).DialContext(ctx, "unixpacket", name); err == nil {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	s := &Socket{conn.(*net.UnixConn)}
	stop := context.AfterFunc(ctx, s.Close)
	greeting := g.host.secret.prove(roleGuest, nil)
	if err = s.send(greeting[:], nil); err == nil {
		err = s.expect(g.host.secret.prove(roleHost, nil))
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Socket) expect(want proof) error {
	var b [len(want)]byte
	n, err := s.conn.Read(b[:])
	if err == nil && !want.equal(b[:n]) {
		err = errImpostor
	}
	return err
}

func (s *Socket) send(record, rights []byte) error {
	_ = s.conn.SetWriteDeadline(time.Now().Add(sendTimeout)) // if the socket is closed, the write says so
	_, _, err := s.conn.WriteMsgUnix(record, rights, nil)
	return err
}

var oneByte = []byte{1}

// SendFile passes a file that this process created.
func (s *Socket) SendFile(f *File) error { return s.send(oneByte, unix.UnixRights(f.fd)) }

// ReceiveFile maps the next file, which must have the given size and sharing.
// It waits until the deadline, if that is not zero.
func (s *Socket) ReceiveFile(deadline time.Time, size int, sharing Sharing) (*File, error) {
	_ = s.conn.SetReadDeadline(deadline) // if the socket is closed, the read says so
	var record [1]byte
	rights := make([]byte, unix.CmsgSpace(4))
	n, rightsSize, _, _, err := s.conn.ReadMsgUnix(record[:], rights)
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(rights[:max(rightsSize, 0)]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	switch {
	case err != nil:
		return nil, err
	case n == 0:
		return nil, io.EOF
	case len(fds) != 1:
		return nil, errors.New("the peer's memory file did not arrive (raise ulimit -n)")
	}
	return adopt(fds[0], size, sharing)
}

// Signal ends one call of the peer's [Socket.Await].
func (s *Socket) Signal() error { return s.send(oneByte, nil) }

// Await waits for a signal until the deadline, if that is not zero. It returns
// [io.EOF] once the peer has closed the socket or exited.
func (s *Socket) Await(deadline time.Time) error {
	_ = s.conn.SetReadDeadline(deadline) // if the socket is closed, the read says so
	var record [1]byte
	_, err := s.conn.Read(record[:])
	return err
}

// Close closes the socket and wakes its callers. Closing again does nothing.
func (s *Socket) Close() { _ = s.conn.Close() }
