//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport"
)

// The doctor role prints its exit status and then its report.
var doctorRole = proctest.Register("doctor", func(args []string) error {
	var output strings.Builder
	fmt.Println(run(context.Background(), thisHost(), append(args, "-json", "-timeout", "1m"), &output, os.Stderr))
	fmt.Print(output.String())
	return nil
})

// The server role prints the addresses of a listener of ours and of a plain one.
var serverRole = proctest.Register("server", func(args []string) error {
	for _, listen := range []func(string, string) (net.Listener, error){transport.Listen, net.Listen} {
		l, err := listen("tcp", args[0]+":0")
		if err != nil {
			return err
		}
		defer l.Close()
		fmt.Println(l.Addr())
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				if _, ours := conn.(*transport.Conn); ours {
					_, _ = io.Copy(io.Discard, conn)
				}
				conn.Close()
			}
		}()
	}
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
})

func doctorIn(t *testing.T, c proctest.Cmd) *report {
	t.Helper()
	first, output, _ := strings.Cut(proctest.Run(t, c), "\n")
	var status int
	if err := json.Unmarshal([]byte(first), &status); err != nil {
		t.Fatal(err)
	}
	return decode(t, output, status)
}

func TestLabHealthyAndDial(t *testing.T) {
	labtest.Need(t)
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "20s")
	server := labtest.Peer.Start(t, serverRole.Cmd(labtest.Peer.IPv4().String()))
	ours, plain := server.Line(), server.Line()

	r := doctorIn(t, labtest.Unprivileged(doctorRole.Cmd("-conformance", ours)))
	t.Log(r)
	if r.count(failure) > 0 {
		t.Errorf("failures on a healthy host:\n%v", r)
	}
	r.expect(t, ok, "access", "rxe0", "rxe provider")
	r.expect(t, ok, "conformance", "rxe0 atomics")
	r.expect(t, ok, "loopback", "rdma on rxe0/1", labtest.Self.IPv4().String())
	r.expect(t, note, "locked-memory", "8 MiB")
	r.expectDial(t, "rdma", transport.ReasonRoute)

	doctor(t, thisHost(), plain).expectDial(t, "tcp", transport.ReasonRoute, transport.ReasonPeer)
}

// applyFix runs the commands that a report gives for a check.
func applyFix(t *testing.T, r *report, check string) {
	t.Helper()
	for _, f := range r.Findings {
		if f.Check == check && f.Level != ok {
			labtest.Self.Shell(t, "sudo() { \"$@\"; }\n"+strings.Join(f.Fix, "\n"))
		}
	}
}

func TestLabFixesWork(t *testing.T) {
	labtest.Need(t)
	t.Setenv("RINGLANE_LINKS", "tcp") // the loopback tests are slow here, and not the point
	nobody := labtest.Unprivileged(doctorRole.Cmd())

	labtest.Self.Disturb(t, "rdma link delete rxe0")
	r := doctor(t, thisHost())
	r.expect(t, note, "devices", "netdev "+labtest.Interface)
	applyFix(t, r, "devices")

	t.Cleanup(func() { labtest.Self.Shell(t, "chmod 0666 /dev/infiniband/*") })
	labtest.Self.Shell(t, "chmod 0600 /dev/infiniband/*; ip link set "+labtest.Interface+" mtu 1500")
	r = doctorIn(t, nobody)
	r.expect(t, failure, "access", "rxe0: this user may not open")
	r.expect(t, failure, "access", "rdma_cm: this user may not open")
	applyFix(t, r, "access")

	r = doctorIn(t, doctorRole.Cmd().AsNobody().Under("prlimit", "--memlock=0"))
	r.expect(t, ok, "access", "rxe0")
	r.expect(t, ok, "access", "rdma_cm")
	r.expect(t, warning, "locked-memory", "0 bytes")
	r.expect(t, failure, "self-test", "--memlock=unlimited")
	r.expect(t, note, "mtu", "carry 1024")
	applyFix(t, r, "mtu")

	r = doctor(t, thisHost())
	r.expect(t, ok, "self-test")
	if mtu := r.Devices[0].Ports[0].MTU; mtu != 4096 {
		t.Errorf("the MTU is %d after its fix", mtu)
	}
}

func TestLabReportAgainstAPeer(t *testing.T) {
	labtest.Need(t)
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "20s") // the peer tests its device within its first handshake
	peer := addressOfPeer(labtest.Peer.Start(t, peerRole.Cmd(labtest.Peer.IPv4().String()+":0")))
	file := filepath.Join(t.TempDir(), "report.json")
	r := doctor(t, thisHost(), "-report", file, peer)
	t.Log(r)
	if trial := expectTrial(t, file, r); trial.Peer == nil || trial.Peer.Devices[0].Name != labtest.Device() {
		t.Errorf("the peer is %+v", trial.Peer)
	}
}
