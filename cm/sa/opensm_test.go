//go:build linux

package sa_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

// fabric is a subnet simulated by ibsim and managed by opensm.
type fabric struct {
	t       *testing.T
	name    string // the prefix of ibsim's abstract sockets
	dir     string
	preload string
}

func startFabric(t *testing.T) *fabric {
	libraries, _ := filepath.Glob("/usr/lib/*/umad2sim/libumad2sim.so")
	if len(libraries) == 0 {
		proctest.Missing(t, "libumad2sim.so", "ibsim-utils")
	}
	f := &fabric{t: t, name: fmt.Sprintf("ringlane%d-%d", os.Getpid(), time.Now().UnixMilli()%1e6), dir: t.TempDir(), preload: libraries[0]}
	ibsim := proctest.Command(proctest.NeedTool(t, "ibsim", "ibsim-utils"), "-n", "-s", "testdata/fabric.net")
	proctest.Start(t, ibsim.WithEnv("IBSIM_SOCKNAME="+f.name).Under("stdbuf", "-oL")).Expect("simulator ready")

	// With two LIDs a port there are tables of two paths, the most that ibsim passes on intact.
	opensm := f.on("manager", proctest.NeedTool(t, "opensm", "opensm"), "--lmc", "1", "--log_file", "stdout")
	proctest.Start(t, opensm.WithEnv("OSM_CACHE_DIR="+f.dir, "OSM_TMP_DIR="+f.dir)).Expect("SUBNET UP")
	return f
}

// on describes a run of a stock tool on a simulated node.
func (f *fabric) on(node, program string, args ...string) proctest.Cmd {
	c := proctest.Command(program, args...).WithEnv("IBSIM_SOCKNAME="+f.name, "SIM_HOST="+node, "LD_PRELOAD="+f.preload)
	c.Dir = f.dir
	return c
}

func (f *fabric) run(node, tool string, args ...string) string {
	return proctest.Run(f.t, f.on(node, proctest.NeedTool(f.t, tool, "infiniband-diags"), args...))
}

func (f *fabric) address(node string) (verbs.GID, uint16) {
	var gid string
	var lid uint16
	if _, err := fmt.Sscanf(f.run(node, "ibaddr"), "GID %s LID start %v", &gid, &lid); err != nil {
		f.t.Fatal(err)
	}
	return netip.MustParseAddr(gid).As16(), lid
}

var dottedField = regexp.MustCompile(`(?m)^\t\t(.+?)\.{2,}(\S+)$`)

// saquery returns the fields that the stock tool prints, as "name=value" with numbers in decimal.
func (f *fabric) saquery(args ...string) []string {
	var fields []string
	for _, m := range dottedField.FindAllStringSubmatch(f.run("client", "saquery", args...), -1) {
		if n, err := strconv.ParseUint(m[2], 0, 64); err == nil {
			m[2] = strconv.FormatUint(n, 10)
		}
		if !strings.HasPrefix(m[1], "resv") {
			fields = append(fields, m[1]+"="+m[2])
		}
	}
	return fields
}

// simPort is a transport that speaks ibsim's socket protocol as one node.
type simPort struct {
	*net.UnixConn
	simulator  *net.UnixAddr
	managerLID uint16
}

const simHeader = 32 // before the 256 bytes of each datagram

func (f *fabric) attach(node string, managerLID uint16) *simPort {
	t := f.t
	socket := func(kind string) *net.UnixAddr {
		return &net.UnixAddr{Net: "unixgram", Name: "@" + f.name + ":" + kind + "\x00"}
	}
	pid := strconv.Itoa(os.Getpid())
	control, err := net.DialUnix("unixgram", socket("ctl"+pid), socket("ctl"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { control.Close() })
	data, err := net.ListenUnixgram("unixgram", socket("in"+pid))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { data.Close() })

	const magic, connect, length = 0xdeadbeef, 1, 44
	request := make([]byte, 80)
	for i, word := range []uint32{magic, 0, connect, length, uint32(os.Getpid())} {
		binary.NativeEndian.PutUint32(request[4*i:], word)
	}
	copy(request[28:], node)
	if _, err := control.Write(request); err != nil {
		t.Fatal(err)
	}
	if err := control.SetReadDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	if _, err := control.Read(request); err != nil {
		t.Fatal(err)
	}
	return &simPort{data, socket(fmt.Sprint("out", binary.NativeEndian.Uint32(request[16:]))), managerLID}
}

func (p *simPort) Administrator() (sa.Endpoint, error) {
	return sa.Endpoint{LID: p.managerLID, QPN: sa.GeneralServicesQPN, QKey: sa.GeneralServicesQKey}, nil
}

func (p *simPort) Send(to sa.Endpoint, message []byte, _ time.Duration) error {
	packet := make([]byte, simHeader+256)
	binary.BigEndian.PutUint16(packet, to.LID)
	binary.BigEndian.PutUint32(packet[8:], to.QPN)
	binary.BigEndian.PutUint32(packet[12:], sa.GeneralServicesQPN)
	binary.BigEndian.PutUint64(packet[24:], uint64(copy(packet[simHeader:], message)))
	_, err := p.WriteToUnix(packet, p.simulator)
	return err
}

func (p *simPort) Receive(ctx context.Context) ([]byte, error) {
	deadline, _ := ctx.Deadline()
	if err := p.SetReadDeadline(deadline); err != nil {
		return nil, err
	}
	packet := make([]byte, simHeader+256)
	if _, err := p.Read(packet); err != nil {
		return nil, err
	}
	return packet[simHeader:][:min(binary.BigEndian.Uint64(packet[24:]), 256)], nil
}

func fields(pairs ...any) []string {
	var out []string
	for pair := range slices.Chunk(pairs, 2) {
		out = append(out, fmt.Sprintf("%v=%v", pair...))
	}
	return out
}

func pathFields(paths ...sa.PathRecord) []string {
	var out []string
	for _, p := range paths {
		reversible := map[bool]uint8{true: 0x80}[p.Reversible]
		out = append(out, fields("service_id", p.ServiceID, "dgid", p.DGID, "sgid", p.SGID, "dlid", p.DLID, "slid", p.SLID,
			"hop_flow_raw", p.FlowLabel<<8|uint32(p.HopLimit), "tclass", p.TrafficClass, "num_path_revers", reversible|p.NumPaths,
			"pkey", p.PKey, "qos_class", p.QoSClass, "sl", p.SL, "mtu", uint8(p.MTUSelector)<<6|uint8(p.MTU),
			"rate", uint8(p.RateSelector)<<6|uint8(p.Rate), "pkt_life", uint8(p.PacketLifetimeSelector)<<6|p.PacketLifetime,
			"preference", p.Preference)...)
	}
	return out
}

func endpointFields(name, qp string, e sa.Endpoint, hopLimit uint8) []string {
	return fields(name+" GID", e.GID, name+" TC/SL/FL", uint32(e.TrafficClass)<<24|uint32(e.SL)<<20|e.FlowLabel,
		name+" LID", e.LID, name+" PKey", e.PKey, name+" "+qp, uint32(hopLimit)<<24|e.QPN, name+" QKey", e.QKey)
}

func TestAgainstOpenSM(t *testing.T) {
	f := startFabric(t)
	managerGID, managerLID := f.address("manager")
	clientGID, clientLID := f.address("client")
	client, err := sa.NewClient(f.attach("client", managerLID), sa.Config{Timeout: 15 * time.Second})
	if err != nil {
		t.Fatal(err)
	}
	compare := func(what string, err error, ours, theirs []string) {
		t.Helper()
		if err != nil || len(ours) == 0 || !slices.Equal(ours, theirs) {
			t.Errorf("%s: %v\n   ours %v\nsaquery %v", what, err, ours, theirs)
		}
	}

	info, err := client.ClassPortInfo(t.Context())
	compare("ClassPortInfo", err, slices.Concat(
		fields("Base version", info.BaseVersion, "Class version", info.ClassVersion, "Capability mask", info.CapabilityMask,
			"Capability mask 2", info.CapabilityMask2, "Response time value", info.ResponseTime),
		endpointFields("Redirect", "QP", info.Redirect, 0),
		endpointFields("Trap", "HL/QP", info.Trap, info.TrapHopLimit),
	), f.saquery("-c"))

	path, err := client.Path(t.Context(), sa.PathRecord{SLID: clientLID, DLID: managerLID}, sa.PathSLID|sa.PathDLID)
	compare("one path", err, pathFields(path), f.saquery("-p", "--slid", fmt.Sprint(clientLID), "--dlid", fmt.Sprint(managerLID)))

	paths, err := client.Paths(t.Context(), sa.PathRecord{SLID: clientLID, DGID: managerGID}, sa.PathSLID|sa.PathDGID)
	compare("a table", err, pathFields(paths...), f.saquery("-p", "--slid", fmt.Sprint(clientLID), "--dgid", managerGID.String()))
	if len(paths) != 2 {
		t.Errorf("the table has %d paths, want 2", len(paths))
	}

	// Four paths join the two GIDs, and ibsim cuts the table off in the fourth.
	if paths, err := client.Paths(t.Context(), sa.PathRecord{SGID: clientGID, DGID: managerGID}, sa.PathSGID|sa.PathDGID); !errors.Is(err, sa.ErrMalformed) {
		t.Errorf("a table that was cut short: %v, %v", paths, err)
	}

	tooWide := sa.PathRecord{SLID: clientLID, DLID: managerLID, MTUSelector: sa.GreaterThan, MTU: path.MTU}
	mask := sa.PathSLID | sa.PathDLID | sa.PathMTUSelector | sa.PathMTU
	if _, err := client.Path(t.Context(), tooWide, mask); !errors.Is(err, sa.StatusNoRecords) {
		t.Errorf("a path with a larger MTU than the fabric's: %v", err)
	}
	if paths, err := client.Paths(t.Context(), tooWide, mask); err != nil || len(paths) != 0 {
		t.Errorf("a table of such paths: %v, %v", paths, err)
	}
}
