//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/ringlane/ringlane/transport"
)

// loopbackBytes is more than the largest default ring, so that the test wraps and needs credits.
const loopbackBytes = 3 << 20

// checkLinks sends data to this process over each link.
func (e *exam) checkLinks(ctx context.Context, rdma []endpoint) {
	localhost := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	e.checkLink(ctx, transport.LinkTCP, "tcp", localhost)
	e.checkLink(ctx, transport.LinkSHM, "shm", localhost)
	for _, end := range rdma {
		e.checkLink(ctx, transport.LinkRDMA, "rdma on "+end.port, end.ip)
	}
}

func (e *exam) checkLink(ctx context.Context, link transport.Link, subject string, ip netip.Addr) {
	const check = "loopback"
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	err := loopback(ctx, link, ip)
	linkErr, classified := errors.AsType[*transport.LinkError](err)
	switch {
	case err == nil:
		e.add(ok, check, subject, fmt.Sprintf("%s crossed intact by way of %v", size(loopbackBytes), ip))
	case classified && linkErr.Reason == transport.ReasonDisabled:
		e.add(note, check, subject, linkErr.Err.Error(), e.fixFor(linkErr)...)
	case classified:
		e.add(failure, check, subject, err.Error(), e.fixFor(linkErr)...)
	default:
		e.add(failure, check, subject, err.Error(), fixForConnection(err, ip.String())...)
	}
}

func loopback(ctx context.Context, link transport.Link, ip netip.Addr) error {
	only := transport.Options{Links: []transport.Link{link}}
	listener, err := (&transport.ListenConfig{Options: only}).Listen(ctx, link.String(), netip.AddrPortFrom(ip, 0).String())
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	client, err := (&transport.Dialer{Options: only}).DialContext(ctx, link.String(), listener.Addr().String())
	if err != nil {
		return err
	}
	defer client.Close()
	server, err := listener.Accept()
	if err != nil {
		return errors.Join(ctx.Err(), err)
	}
	defer server.Close()
	if took := client.(*transport.Conn).Link(); took != link {
		return fmt.Errorf("the connection took the %v link", took)
	}
	deadline, _ := ctx.Deadline()
	if err := errors.Join(client.SetDeadline(deadline), server.SetDeadline(deadline)); err != nil {
		return err
	}
	return transfer(client, server)
}

func transfer(from io.Writer, to io.ReadCloser) error {
	sent, received := make([]byte, loopbackBytes), make([]byte, loopbackBytes)
	rand.Read(sent)
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		written <- err
	}()
	_, err := io.ReadFull(to, received)
	if err != nil {
		to.Close() // ends the write
	}
	if err = errors.Join(err, <-written); err == nil && !bytes.Equal(sent, received) {
		err = errors.New("the bytes that arrived differ from those sent")
	}
	return err
}

// expected reports whether a link was never a candidate, as opposed to tried in vain.
func expected(f *transport.LinkError) bool {
	return slices.Contains([]transport.Reason{transport.ReasonDisabled, transport.ReasonRoute, transport.ReasonNoDevice}, f.Reason)
}

// fixFor returns the commands that cure a link's failure, or else show its cause.
func (e *exam) fixFor(f *transport.LinkError) []string {
	shm := f.Link == transport.LinkSHM
	switch f.Reason {
	case transport.ReasonDisabled:
		return []string{"unset RINGLANE_LINKS"}
	case transport.ReasonRoute, transport.ReasonNoDevice:
		if shm {
			return []string{"# run both programs in one network namespace, or set RINGLANE_DIR to a directory that both have"}
		} else if len(e.Devices) == 0 {
			return e.softRoCE()
		}
		return []string{"rdma link show; ip route get ADDRESS  # dial the peer's address on an RDMA interface, or name that interface in RINGLANE_FABRIC on both hosts"}
	case transport.ReasonPermission:
		if shm {
			return []string{"# let the sandbox use memfd_create, and sockets of AF_UNIX and AF_NETLINK"}
		}
		return []string{"sudo chmod 0666 /dev/infiniband/uverbs* " + cmNode, passDevices}
	case transport.ReasonLockedMemory:
		return raiseLockedMemory
	case transport.ReasonLimit:
		return slices.Concat([]string{"doctor  # on both hosts, to see which limit is low", raiseMappings}, raiseDescriptors)
	case transport.ReasonPeer:
		return []string{"doctor  # on the server's host, as its user", "# and have the server listen with transport.Listen or transport.Wrap"}
	case transport.ReasonVersion:
		return []string{"go get github.com/ringlane/ringlane@latest  # in the older program"}
	case transport.ReasonUntrusted:
		return []string{"sudo ss -ltnpe; sudo rdma resource show cm_id  # on the server's host: one process should hold the port"}
	case transport.ReasonTimeout:
		if shm {
			return []string{"export RINGLANE_HANDSHAKE_TIMEOUT=2s  # if the server is only slow"}
		}
		return []string{
			"doctor  # on the server's host, as its user",
			"# let UDP port 4791 (RoCE v2) through between the hosts",
			"export RINGLANE_HANDSHAKE_TIMEOUT=2s  # if the server is only slow",
		}
	case transport.ReasonSelfTest:
		return []string{"doctor -conformance", showKernelLog}
	}
	if shm {
		return []string{"export RINGLANE_LINKS=rdma,tcp  # to do without shm meanwhile"}
	}
	return []string{"doctor -conformance", withoutRDMALink}
}

// fixForConnection is fixFor for an error that no other link would have avoided.
func fixForConnection(err error, host string) []string {
	for _, setting := range os.Environ() {
		name, _, _ := strings.Cut(setting, "=")
		if strings.HasPrefix(name, "RINGLANE_") && strings.Contains(err.Error(), name) {
			return []string{"unset " + quote(name)}
		}
	}
	_, badName := errors.AsType[*net.DNSError](err)
	_, badAddress := errors.AsType[*net.AddrError](err)
	switch {
	case badName, badAddress:
		return []string{"getent hosts -- " + quote(host) + "  # check the name and the port"}
	case errors.Is(err, syscall.ECONNREFUSED):
		return []string{"ss -ltn  # on the server's host: start the server, or dial the address that it listens on"}
	}
	return []string{"ip -brief address; ping -c 3 -- " + quote(host) + "  # check interfaces, routes and firewalls"}
}
