{{/* These refuse what the agent would refuse, so that no pod is left to crash. */}}

{{/* Something, if the text is an IP address. */}}
{{- define "apiserver-lb.isIp" -}}
{{- $byte := "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" -}}
{{- $group := "[0-9a-f]{1,4}" -}}
{{- $groups := printf "(%s(:%s)*)?" $group $group -}}
{{- $count := len (regexFindAll "[0-9a-f]+" . -1) -}}
{{- $isIpv6 := or (regexMatch (printf "^%s(:%s){7}$" $group $group) .) (and (regexMatch (printf "^%s::%s$" $groups $groups) .) (lt $count 8)) -}}
{{- if or $isIpv6 (regexMatch (printf "^(%s\\.){3}%s$" $byte $byte) .) }}yes{{ end -}}
{{- end -}}

{{/* It takes the value's `name`, its `text`, and the `kind`: a host, a vip, a floating VIP or an address to listen on. */}}
{{- define "apiserver-lb.checkAddress" -}}
{{- $text := .text | trim | lower -}}
{{- $isHost := eq .kind "host" -}}
{{- if $isHost }}{{ $text = $text | trimPrefix "https://" | trimSuffix "/" }}{{ end -}}
{{- $port := ternary "" (regexFind ":[0-9]+$" $text) (not (empty (include "apiserver-lb.isIp" $text))) -}}
{{- $host := regexReplaceAll "^\\[(.*:.*)\\]$" (trimSuffix $port $text) "${1}" -}}
{{- $isIp := and (include "apiserver-lb.isIp" $host) (or (not $port) (not (contains ":" $host)) (hasPrefix "[" $text)) -}}
{{- $label := "[a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?" -}}
{{- $isName := and (regexMatch (printf "^(%s\\.)*%s\\.?$" $label $label) $host) (not (regexMatch "(^|\\.)[0-9]+\\.?$" $host)) (lt (len $host) 254) -}}
{{- $number := trimPrefix ":" $port | atoi -}}
{{- $expected := "" -}}
{{- if and $isHost (not (or $isIp $isName)) -}}
  {{- $expected = "HOST[:PORT], such as 192.0.2.11, cp1.example.com:6443 or [2001:db8::11]:6443" -}}
{{- else if and (not $isHost) (not (and $isIp $port)) -}}
  {{- $expected = "ADDR:PORT, such as 192.0.2.250:6443 or [2001:db8::250]:6443" -}}
{{- else if and $port (or (lt $number 1) (gt $number 65535)) -}}
  {{- $expected = "a port from 1 to 65535" -}}
{{- else if and $isIp (ne .kind "listen") (regexMatch "^([0:.]+$|255\\.255\\.255\\.255|2(2[4-9]|3[0-9])\\.|ff[0-9a-f]{2}:|fe[89ab][0-9a-f]:)" $host) -}}
  {{- $expected = "a unicast address that is not IPv6 link-local" -}}
{{- else if and (eq .kind "floating") (regexMatch "^(127\\.|[0:]+1$)" $host) -}}
  {{- $expected = "an address that other machines can reach" -}}
{{- end -}}
{{- with $expected }}{{ fail (printf "invalid value %q for %s: expected %s" $.text $.name .) }}{{ end -}}
{{- end -}}

{{- define "apiserver-lb.check" -}}
{{- $lists := dict -}}
{{- range $name, $value := dict "backends" .Values.backends "vips" .Values.vips "floatingVip.address" .Values.floatingVip.address "intercept" (include "apiserver-lb.intercept" .) -}}
  {{- $_ := set $lists $name (ternary list ($value | default list | join "," | splitList "," | uniq) (empty $value)) -}}
{{- end -}}
{{- $floating := get $lists "floatingVip.address" -}}
{{- range $name, $kind := dict "backends" "host" "vips" "vip" "floatingVip.address" "floating" "intercept" "host" -}}
  {{- range get $lists $name }}{{ include "apiserver-lb.checkAddress" (dict "name" $name "kind" $kind "text" .) }}{{ end -}}
{{- end -}}
{{- include "apiserver-lb.checkAddress" (dict "name" "healthAddress" "kind" "listen" "text" .Values.healthAddress) -}}
{{- range $lists.intercept -}}
  {{- if has . (list "true" "false" "on" "off" "yes" "no" "none") }}{{ fail (printf "invalid value %q for intercept: expected auto, off or HOST[:PORT]" .) }}{{ end -}}
{{- end -}}

{{- $vips := concat ($lists.vips | default (list "127.0.0.1:6443" "[::1]:6443")) $floating -}}
{{- if or (gt (len $vips) 8) (gt (len $lists.intercept) 8) (gt (len $lists.backends) 32) -}}
  {{- fail "too many addresses: expected at most 8 VIPs, 8 endpoints and 32 backends" -}}
{{- end -}}
{{- range $vip := $vips -}}
  {{- $host := regexReplaceAll ":[0-9]+$" $vip "" -}}
  {{- $port := trimPrefix $host $vip -}}
  {{- if or (has $vip $lists.backends) (and (eq $port ":6443") (has (trimAll "[]" $host) $lists.backends)) -}}
    {{- fail (printf "invalid value %q for backends: expected an apiserver, but this is a VIP" $vip) -}}
  {{- end -}}
  {{- if has $.Values.healthAddress (list $vip (print "0.0.0.0" $port) (print "[::]" $port)) -}}
    {{- fail (printf "invalid value %q for healthAddress: expected an address and port that no VIP uses" $.Values.healthAddress) -}}
  {{- end -}}
  {{- range concat $lists.vips $lists.backends -}}
    {{- if and (has $vip $floating) (or (eq . (trimAll "[]" $host)) (hasPrefix (print $host ":") .)) -}}
      {{- fail (printf "invalid value %q for floatingVip.address: expected an address that no other VIP or backend has" $vip) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if gt (len $floating) 1 -}}
  {{- $isPair := and (eq (len $floating) 2) (ne (hasPrefix "[" (first $floating)) (hasPrefix "[" (last $floating))) -}}
  {{- if not (and $isPair (hasSuffix (regexFind ":[0-9]+$" (first $floating)) (last $floating))) -}}
    {{- fail "invalid value for floatingVip.address: expected at most one address of each family, with the same port" -}}
  {{- end -}}
{{- end -}}
{{- if has (int .Values.floatingVip.routeTable) (list 255 6444 6445) -}}
  {{- fail "invalid value for floatingVip.routeTable: expected a table other than 255, 6444 and 6445" -}}
{{- end -}}

{{- $bgp := .Values.floatingVip.bgp | default dict -}}
{{- range $settings := append (values ($bgp.nodes | default dict)) $bgp | compact -}}
  {{- $numbers := list $settings.asn -}}
  {{- $addresses := list $settings.routerId -}}
  {{- if regexMatch ":|^0\\.0\\.0\\.0$" ($settings.routerId | default "") }}{{ fail "invalid value for a routerId: expected the form of an IPv4 address" }}{{ end -}}
  {{- $sessions := list -}}
  {{- range $settings.peers -}}
    {{- include "apiserver-lb.checkAddress" (dict "name" "a BGP peer" "kind" "host" "text" .address) -}}
    {{- if has (list .address .source) $sessions }}{{ fail (printf "the BGP peer %s is named twice" .address) }}{{ end -}}
    {{- $sessions = append $sessions (list .address .source) -}}
    {{- $numbers = append $numbers (.asn | default "0") -}}
    {{- $addresses = concat $addresses (list .source (regexReplaceAll "^(?:\\[(.*)\\]|([0-9.]+)):[0-9]+$" .address "${1}${2}" | default "-")) -}}
  {{- end -}}
  {{- range compact $numbers -}}
    {{- $text := include "apiserver-lb.number" . | trim | lower | trimPrefix "as" -}}
    {{- $halves := splitList "." $text -}}
    {{- $number := ternary (atoi $text) (add (mul (atoi (first $halves)) 65536) (atoi (last $halves))) (eq (len $halves) 1) | int64 -}}
    {{- $isWellFormed := and (regexMatch "^[0-9]{1,10}(\\.[0-9]{1,5})?$" $text) (or (eq (len $halves) 1) (lt (atoi (last $halves)) 65536)) -}}
    {{- if not (and $isWellFormed (gt $number 0) (lt $number 4294967295) (ne $number 23456)) -}}
      {{- fail (printf "invalid value %q for an asn: expected an AS number from 1 to 4294967294, other than 23456" $text) -}}
    {{- end -}}
  {{- end -}}
  {{- range compact $addresses -}}
    {{- if not (include "apiserver-lb.isIp" (lower .)) }}{{ fail (printf "invalid value %q in floatingVip.bgp: expected an IP address" .) }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- range .Values.extraArgs -}}
  {{- $flag := regexFind "^--[^=]*" . -}}
  {{- if and $flag (not (has $flag ($.Files.Lines "files/flags.txt"))) }}{{ fail (printf "invalid value %q for extraArgs: the agent has no such flag" .) }}{{ end -}}
{{- end -}}
{{- end -}}
