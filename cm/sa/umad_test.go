//go:build linux

package sa

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/verbs"
)

func TestPortInSysfs(t *testing.T) {
	sysfs := fstest.MapFS{}
	for name, value := range map[string]string{
		"infiniband_mad/umad0/ibdev": "ib0", "infiniband_mad/umad0/port": "1",
		"infiniband_mad/umad1/ibdev": "ib0", "infiniband_mad/umad1/port": "2",
		"infiniband/ib0/ports/1/sm_lid": "0x0", "infiniband/ib0/ports/1/sm_sl": "0",
		"infiniband/ib0/ports/2/sm_lid": "0x2a", "infiniband/ib0/ports/2/sm_sl": "3",
		"infiniband/ib0/ports/2/pkeys/0": "0x8001", "infiniband/ib0/ports/2/pkeys/1": "0x7fff",
	} {
		sysfs["class/"+name] = &fstest.MapFile{Data: []byte(value + "\n")}
	}
	p := port{sysfs, "ib0", 2}
	if node, err := p.node(); node != "umad1" {
		t.Errorf("node: %q, %v", node, err)
	}
	if got, err := p.administrator(); got != (Endpoint{LID: 42, SL: 3, PKey: 0xffff, QPN: 1, QKey: 0x80010000}) {
		t.Errorf("administrator: %+v, %v", got, err)
	}
	for pkey, want := range map[uint16]uint16{0: 1, 0xffff: 1, 0x0001: 0} {
		if got, err := p.pkeyIndex(pkey); got != want || err != nil {
			t.Errorf("index of P_Key %#x: %d, %v", pkey, got, err)
		}
	}
	if _, err := p.pkeyIndex(2); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("a foreign partition: %v", err)
	}
	if _, err := (port{sysfs, "ib0", 1}).administrator(); !errors.Is(err, ErrNoAdministrator) {
		t.Errorf("an unmanaged port: %v", err)
	}
	if _, err := (port{sysfs, "ib0", 3}).node(); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing port: %v", err)
	}
}

func labGID(t *testing.T, ip netip.Addr) (Endpoint, uint8) {
	device, err := verbs.Open(labtest.Device())
	if err != nil {
		t.Fatal(err)
	}
	defer device.Close()
	entries, err := device.GIDs()
	for _, e := range entries {
		if e.GID.Addr() == ip {
			return Endpoint{GID: e.GID, QPN: GeneralServicesQPN, QKey: GeneralServicesQKey}, uint8(e.Index)
		}
	}
	t.Fatalf("no GID for %v: %v", ip, err)
	return Endpoint{}, 0
}

// Soft-RoCE has no administrator, but its user MAD device is the real one, so a
// second agent on the port plays the part.
func TestLabUserMADDevice(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	labtest.Self.Shell(t, "modprobe ib_umad; for d in /sys/class/infiniband_mad/umad*; do test -e /dev/infiniband/${d##*/}; done")
	// The kernel matches a response by the GID in its routing header, which IPv4 lacks.
	self, gidIndex := labGID(t, labtest.Self.IPv6())
	moved := self
	moved.TrafficClass = 0x20

	server, err := openUMAD(labtest.Device(), 1, gidIndex, MethodGet, MethodGetTable)
	if err != nil {
		t.Fatal(err)
	}
	const tableSize = 100 // 33 datagrams
	var followed atomic.Bool
	var wg sync.WaitGroup
	defer wg.Wait()
	defer server.Close()
	wg.Go(func() {
		// The first request is lost, every other one redirected until the client has followed, and ClassPortInfo never answered.
		for n := 0; ; n++ {
			wire, err := server.Receive(t.Context())
			var m Message
			if err != nil || m.UnmarshalBinary(wire) != nil {
				return
			}
			switch m.Method = m.Method.Response(); {
			case n == 0, m.Attribute == AttrClassPortInfo:
				continue
			case n%2 == 1 && !followed.Load():
				m.Status = StatusRedirect
				m.Data, _ = ClassPortInfo{Redirect: moved}.MarshalBinary()
			case m.Method == MethodGetTableResp:
				m.RecordSize, m.Data = PathRecordSize, nil
				for lid := range uint16(tableSize) {
					record, _ := PathRecord{DLID: lid}.MarshalBinary()
					m.Data = append(m.Data, record...)
				}
			}
			wire, _ = m.MarshalBinary()
			header := frameHeader(self, 0)
			header.ID, header.GIDIndex, header.Retries = server.agent, gidIndex, 3
			if _, err := server.file.Write(append(abi.Bytes(&header), wire...)); err != nil {
				t.Error(err)
			}
		}
	})

	open := func(config Config) *Client {
		client, err := Open(labtest.Device(), 1, config)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { client.Close() })
		return client
	}
	client := open(Config{Administrator: self, GIDIndex: gidIndex, Timeout: time.Second, Attempts: 10})
	query := PathRecord{DLID: 7, SL: 3}
	for tries := 0; client.redirected != moved; tries++ { // a redirect that the host holds up is stale
		if path, err := client.Path(t.Context(), query, PathDLID); err != nil || path != query || tries == 10 {
			t.Fatalf("got %+v, %v, from %v", path, err, client.redirected)
		}
	}
	followed.Store(true)
	paths, err := client.Paths(t.Context(), query, PathSL)
	if err != nil || len(paths) != tableSize {
		t.Errorf("got %d paths, %v", len(paths), err)
	}
	for i, path := range paths {
		if int(path.DLID) != i {
			t.Fatalf("path %d is %+v", i, path)
		}
	}

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := client.ClassPortInfo(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with a deadline: %v", err)
	}
	hasty := open(Config{Administrator: self, GIDIndex: gidIndex, Timeout: 20 * time.Millisecond})
	if _, err := hasty.ClassPortInfo(t.Context()); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("with no answer: %v", err)
	}
	if _, err := open(Config{}).ClassPortInfo(t.Context()); !errors.Is(err, ErrNoAdministrator) {
		t.Errorf("with no administrator named: %v", err)
	}
}

// routedOnly is the device of a port that requires a routing header.
type routedOnly struct{ sent []abi.MADHdr }

func (w *routedOnly) Write(b []byte) (int, error) {
	header := abi.Decode[abi.MADHdr](b)
	if header.GRHPresent == 0 {
		return 0, unix.EINVAL
	}
	w.sent = append(w.sent, header)
	return len(b), nil
}

func TestPortThatRequiresRoutingHeaders(t *testing.T) {
	u := umad{port: port{fstest.MapFS{
		"class/infiniband/ib0/ports/1/pkeys/0": {Data: []byte("0xffff\n")},
		"class/infiniband/ib0/ports/1/gids/0":  {Data: []byte("fe80:0000:0000:0001:0002:c903:00a1:b2c3\n")},
	}, "ib0", 1}}
	var w routedOnly
	err := u.sendOn(&w, Endpoint{LID: 1}, nil, time.Second)
	if err != nil || len(w.sent) != 1 || w.sent[0].GID != netip.MustParseAddr("fe80:0:0:1:200::2").As16() {
		t.Errorf("sent %+v, %v", w.sent, err)
	}
}
