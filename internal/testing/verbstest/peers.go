//go:build linux

package verbstest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

func testDevinfo(t *testing.T, c *verbs.Context) {
	out := labtest.Self.Run(t, proctest.Command("ibv_devinfo", "-v", "-d", labtest.Device()))
	printed := map[string]string{}
	for _, m := range regexp.MustCompile(`(?m)^\s*(\w+):\s+(.*)$`).FindAllStringSubmatch(out, -1) {
		printed[m[1]] = m[2]
	}
	d := c.Attr()
	p, err := c.QueryPort(1)
	must(t, err)
	for name, want := range map[string]string{
		"hca_id": c.Device().Name, "fw_ver": d.Firmware, "node_guid": d.GUID.String(),
		"sys_image_guid": d.SystemImageGUID.String(), "link_layer": p.LinkLayer.String(),
	} {
		if printed[name] != want {
			t.Errorf("%s is %q, and %q in ibv_devinfo", name, want, printed[name])
		}
	}
	for name, want := range map[string]any{
		"vendor_id": d.VendorID, "vendor_part_id": d.PartID, "hw_ver": d.HardwareVersion, "phys_port_cnt": d.Ports,
		"max_mr_size": d.MaxMRSize, "page_size_cap": d.PageSizes, "max_qp": d.MaxQP, "max_qp_wr": d.MaxQPWR,
		"device_cap_flags": d.Flags, "max_sge": d.MaxSGE, "max_sge_rd": d.MaxReadSGE, "max_cq": d.MaxCQ, "max_cqe": d.MaxCQE,
		"max_mr": d.MaxMR, "max_pd": d.MaxPD, "max_qp_rd_atom": d.MaxResponderResources, "max_qp_init_rd_atom": d.MaxInitiatorDepth,
		"max_mcast_grp": d.MaxMulticastGroups, "max_mcast_qp_attach": d.MaxMulticastQPsInGroup, "max_ah": d.MaxAH,
		"max_srq": d.MaxSRQ, "max_srq_wr": d.MaxSRQWR, "max_srq_sge": d.MaxSRQSGE, "max_pkeys": d.MaxPKeys, "local_ca_ack_delay": d.AckDelay,
		"state": p.State, "max_mtu": p.MaxMTU, "active_mtu": p.ActiveMTU, "sm_lid": p.SMLID, "port_lid": p.LID, "port_lmc": p.LMC,
		"max_msg_sz": p.MaxMessage, "port_cap_flags": p.Flags, "bad_pkey_cntr": p.BadPKeys, "qkey_viol_cntr": p.QKeyViolations,
		"sm_sl": p.SMSL, "pkey_tbl_len": p.PKeyTableLen, "gid_tbl_len": p.GIDTableLen, "subnet_timeout": p.SubnetTimeout,
		"active_width": p.Width, "active_speed": p.Speed, "phys_state": p.PhysState,
	} {
		text := printed[name] // a number, or a name with the number in brackets
		n, err := strconv.ParseUint(strings.TrimSuffix(text[strings.LastIndex(text, "(")+1:], ")"), 0, 64)
		if err != nil || fmt.Sprint(n) != fmt.Sprintf("%d", want) {
			t.Errorf("%s is %d, and %q in ibv_devinfo", name, want, text)
		}
	}
	if d.Atomics == strings.HasPrefix(printed["atomic_cap"], "ATOMIC_NONE") {
		t.Errorf("Atomics is %v, and %s in ibv_devinfo", d.Atomics, printed["atomic_cap"])
	}

	gids, err := c.GIDs()
	must(t, err)
	lines := regexp.MustCompile(`GID\[ *(\d+)\]:\s+(\S+), (.*)`).FindAllStringSubmatch(out, -1)
	if len(lines) == 0 || len(lines) != len(gids) {
		t.Fatalf("the GIDs are %v, and %q in ibv_devinfo", gids, lines)
	}
	ifi, err := net.InterfaceByName(labtest.Interface)
	must(t, err)
	for i, e := range gids {
		if m := lines[i]; m[1] != strconv.Itoa(e.Index) || netip.MustParseAddr(m[2]).As16() != e.GID || m[3] != e.Type.String() || e.IfIndex != ifi.Index {
			t.Errorf("a GID is %+v, and %q in ibv_devinfo", e, m[0])
		}
	}
	if key, err := c.QueryPKey(1, 0); key != 0xffff {
		t.Errorf("the first P_Key is %#x (%v), not the default", key, err)
	}
}

// echo is a peer on the native provider. It swaps addresses over its standard
// streams, and answers each message on RC and on UD with the same bytes.
var echo = proctest.Register("verbs-echo", func(args []string) error {
	self, peer := netip.MustParseAddr(args[0]), netip.MustParseAddr(args[1])
	c, err := verbs.Open("")
	if err != nil {
		return err
	}
	rc, err1 := newEndpoint(c, verbs.RC)
	ud, err2 := newEndpoint(c, verbs.UD)
	qpn, err3 := strconv.Atoi(args[2])
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	if err := errors.Join(activate(rc.qp, self, peer, uint32(qpn)), activate(ud.qp, self, peer, 0), rc.recv(0, 64), ud.recv(0, 8192)); err != nil {
		return err
	}
	fmt.Println(c.Provider(), rc.qp.Num(), ud.qp.Num(), rc.mr.Addr(), rc.mr.RKey())

	ctx := context.Background()
	wc, err := ud.await(ctx, verbs.WCRecv)
	if err != nil {
		return err
	}
	ah, err := ud.pd.CreateAHFromWC(&wc, ud.mr.Bytes(), 1)
	if err != nil {
		return err
	}
	reply := verbs.SendWR{Op: verbs.OpSend, Inline: ud.mr.Bytes()[verbs.GRHSize:wc.Len], Dest: ah.Dest(wc.SrcQPN, qkey)}
	if err := ud.do(ctx, reply, verbs.WCSend); err != nil {
		return err
	}
	if wc, err = rc.await(ctx, verbs.WCRecv); err != nil {
		return err
	}
	return rc.do(ctx, verbs.SendWR{Op: verbs.OpSendImm, Imm: wc.Imm + 1, Inline: rc.mr.Bytes()[:wc.Len]}, verbs.WCSend)
})

func testNativePeer(t *testing.T, c *verbs.Context) {
	ctx := patient(t)
	for _, addrs := range [][2]netip.Addr{{labtest.Self.IPv4(), labtest.Peer.IPv4()}, {labtest.Self.IPv6(), labtest.Peer.IPv6()}} {
		self, peer := addrs[0], addrs[1]
		rc, ud := Own(newEndpoint(c, verbs.RC))(t), Own(newEndpoint(c, verbs.UD))(t)
		p := labtest.Peer.Start(t, echo.Cmd(peer.String(), self.String(), fmt.Sprint(rc.qp.Num())).WithEnv("RINGLANE_PROVIDER=rxe"))
		var rcQPN, udQPN, rkey uint32
		var addr uint64
		must(t, second(fmt.Sscanf(p.Line(), "rxe %d %d %d %d", &rcQPN, &udQPN, &addr, &rkey)))
		must(t, errors.Join(activate(rc.qp, self, peer, rcQPN), activate(ud.qp, self, peer, 0), rc.recv(0, 64), ud.recv(0, 8192)))

		to, err := path(c, self, peer)
		must(t, err)
		ah := Own(ud.pd.CreateAH(to))(t)
		must(t, ud.do(ctx, verbs.SendWR{Op: verbs.OpSend, Inline: []byte("datagram"), Dest: ah.Dest(udQPN, qkey)}, verbs.WCRecv))
		h, err := verbs.ParseGRH(ud.mr.Bytes())
		if err != nil || h.Src.Addr() != peer || h.Dst.Addr() != self || !bytes.HasPrefix(ud.mr.Bytes()[verbs.GRHSize:], []byte("datagram")) {
			t.Errorf("the answer from %v is %q with header %+v (%v)", peer, ud.mr.Bytes()[verbs.GRHSize:][:8], h, err)
		}

		const size = 100_000
		mem := rc.mr.Bytes()
		sent, back := mem[1024:][:size], mem[128<<10:][:size]
		_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
		remote := func(op verbs.Opcode, local []byte) verbs.SendWR {
			return verbs.SendWR{Op: op, SGL: []verbs.SGE{rc.mr.SGEOf(local)}, RemoteAddr: addr + 1024, RKey: rkey, CompareAdd: 5}
		}
		must(t, rc.do(ctx, remote(verbs.OpWrite, sent), verbs.WCWrite))
		must(t, rc.do(ctx, remote(verbs.OpFetchAdd, mem[512:520]), verbs.WCFetchAdd))
		must(t, rc.do(ctx, remote(verbs.OpRead, back), verbs.WCRead))
		word := binary.NativeEndian.Uint64
		if !bytes.Equal(back[8:], sent[8:]) || word(mem[512:]) != word(sent) || word(back) != word(sent)+5 {
			t.Errorf("write, fetch-and-add and read on %v gave the wrong bytes", peer)
		}
		must(t, second(rc.qp.PostSend([]verbs.SendWR{{Op: verbs.OpSendImm, Imm: 0xff, Inline: []byte("message")}})))
		if wc, err := rc.await(ctx, verbs.WCRecv); err != nil || wc.Imm != 0x100 || string(mem[:wc.Len]) != "message" {
			t.Errorf("the answer from %v is %+v (%v)", peer, wc, err)
		}
		p.Success()
	}
}

func testMulticast(t *testing.T, c *verbs.Context) {
	ctx := patient(t)
	ifi, err := net.InterfaceByName(labtest.Interface)
	must(t, err)
	for self, group := range map[netip.Addr]netip.Addr{
		labtest.Self.IPv4(): netip.MustParseAddr("239.1.1.9"),
		labtest.Self.IPv6(): netip.MustParseAddr("ff05::9"),
	} {
		Own(net.ListenMulticastUDP("udp", ifi, &net.UDPAddr{IP: group.AsSlice()}))(t) // the host's membership
		sender, members := looped(t, c, verbs.UD), []*endpoint{looped(t, c, verbs.UD), looped(t, c, verbs.UD)}
		for _, m := range members {
			must(t, errors.Join(m.qp.AttachMulticast(group.As16(), 0), m.recv(0, 8192), m.recv(0, 8192)))
		}
		to, err := path(c, self, group)
		must(t, err)
		wr := verbs.SendWR{Op: verbs.OpSend, Dest: Own(sender.pd.CreateAH(to))(t).Dest(verbs.MulticastQPN, qkey)}
		must(t, sender.do(ctx, wr, verbs.WCSend))
		for _, m := range members {
			wc, err := m.await(ctx, verbs.WCRecv)
			must(t, err)
			if back, err := c.ReplyPath(&wc, m.mr.Bytes(), 1); err != nil || back.DGID.Addr() != self || back.SGIDIndex != to.SGIDIndex {
				t.Errorf("the reply to a multicast from %v takes %+v (%v)", self, back, err)
			}
		}
		must(t, members[0].qp.DetachMulticast(group.As16(), 0))
		must(t, sender.do(ctx, wr, verbs.WCSend))
		must(t, second(members[1].await(ctx, verbs.WCRecv)))
		if n, _ := members[0].cq.Poll(make([]verbs.WC, 1)); n != 0 {
			t.Errorf("a queue pair got a datagram for %v after detaching", group)
		}
	}
}
