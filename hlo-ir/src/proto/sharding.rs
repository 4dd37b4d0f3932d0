//! Shardings, between their text and their proto. Nothing here interprets them.

use std::fmt::{Display, Write};

use super::fields::{index, numbered, numbers, required};
use super::{Converted, xla};
use crate::shape::join;
use crate::text::{Cursor, Mesh, Parsed, metadata_text};

/// `OpSharding.Type`, in the order of its numbers.
const TYPES: [&str; 7] = ["replicated", "maximal", "tuple", "devices", "manual", "unknown", "unreduced"];
const MAXIMAL: i32 = 1;
const TUPLE: i32 = 2;
const TILED: i32 = 3;
const GROUPS: [&str; 2] = ["shard_as", "shard_like"];
const REDUCTIONS: [&str; 3] = ["sum", "max", "min"];

pub fn parse_sharding(cursor: &mut Cursor) -> Parsed<xla::OpSharding> {
    let mut ahead = *cursor;
    if ahead.eat("{") && (ahead.at("{") || ahead.at("}")) {
        return Ok(xla::OpSharding { r#type: TUPLE, tuple_shardings: cursor.list(parse_leaf)?, ..Default::default() });
    }
    parse_leaf(cursor)
}

fn parse_leaf(cursor: &mut Cursor) -> Parsed<xla::OpSharding> {
    let start = cursor.here();
    let mut sharding = xla::OpSharding::default();
    cursor.expect("{")?;
    if cursor.at("mesh") || cursor.at("maximal_mesh") {
        sharding.named_sharding = Some(parse_named(cursor)?);
    }
    while !cursor.eat("}") {
        if cursor.eat_word("device") {
            cursor.expect("=")?;
            sharding.tile_assignment_devices.push(cursor.integer()?);
        } else if cursor.eat_word("last_tile_dim_replicate") {
            sharding.replicate_on_last_tile_dim = true;
        } else if cursor.eat_word("last_tile_dims") {
            cursor.expect("=")?;
            sharding.last_tile_dims = cursor.list(|cursor| cursor.numbered(&TYPES))?;
        } else if cursor.eat_word("metadata") {
            sharding.metadata = parse_metadata(cursor)?;
        } else if cursor.at("shard_") {
            sharding.is_shard_group = true;
            sharding.shard_group_type = cursor.numbered(&GROUPS)?;
            sharding.shard_group_id = cursor.integer()?;
        } else {
            sharding.r#type = cursor.numbered(&TYPES)?;
            if sharding.r#type == TILED {
                parse_tiles(cursor, &mut sharding)?;
            }
        }
    }
    // A proto is never written with a sharding that could not be read from it.
    sharding_text(&sharding).map_err(|message| start.error(message))?;
    Ok(sharding)
}

/// `=[2,2]0,1,2,3` or `=[2,2]<=[4]`.
fn parse_tiles(cursor: &mut Cursor, sharding: &mut xla::OpSharding) -> Parsed {
    cursor.expect("=")?;
    cursor.expect("[")?;
    sharding.tile_assignment_dimensions = cursor.until("]", Cursor::integer::<i64>)?;
    if cursor.eat("<=") {
        let (dims, permutation) = cursor.iota_order()?;
        (sharding.iota_reshape_dims, sharding.iota_transpose_perm) = (dims, numbers(&permutation));
        return Ok(());
    }
    while sharding.tile_assignment_devices.is_empty() || cursor.eat(",") {
        sharding.tile_assignment_devices.push(cursor.integer()?);
    }
    Ok(())
}

/// `={...}` or `={{...}, {...}}`.
fn parse_metadata(cursor: &mut Cursor) -> Parsed<Vec<xla::OpMetadata>> {
    cursor.expect("=")?;
    let one = |cursor: &mut Cursor| cursor.metadata().map(|metadata| (&metadata).into());
    let mut ahead = *cursor;
    if ahead.eat("{") && ahead.at("{") { cursor.list(one) } else { Ok(vec![one(cursor)?]) }
}

fn parse_axis(cursor: &mut Cursor, mesh: &Mesh) -> Parsed<xla::AxisRefProto> {
    let axis = cursor.mesh_axis(mesh)?;
    let sub_axis_info = axis.part.map(|(pre_size, size)| xla::SubAxis { pre_size, size });
    Ok(xla::AxisRefProto { mesh_axis_index: axis.index as i64, sub_axis_info })
}

fn parse_named(cursor: &mut Cursor) -> Parsed<xla::NamedShardingProto> {
    let mut mesh = Mesh::default();
    if cursor.eat("maximal_mesh[device_id=") {
        mesh.devices.push(cursor.integer()?);
        cursor.expect("]")?;
    } else {
        mesh = cursor.mesh()?;
    }
    let mut named = xla::NamedShardingProto::default();
    while cursor.eat(",") {
        if cursor.eat("[") {
            named.dim_shardings = cursor.until("]", |cursor| {
                let entries: Vec<_> = cursor
                    .list(|cursor| if cursor.eat("?") { Ok(None) } else { parse_axis(cursor, &mesh).map(Some) })?;
                Ok(xla::DimensionSharding {
                    is_closed: !entries.contains(&None),
                    axes: entries.into_iter().flatten().collect(),
                })
            })?;
            continue;
        }
        let part =
            cursor.keyword("a part of a sharding", &["replicated", "unreduced", "manual", "metadata"], |name| name)?;
        let axes = match part {
            "metadata" => {
                named.metadata = parse_metadata(cursor)?;
                continue;
            }
            _ if cursor.eat("=") => {
                if !cursor.at("{") {
                    named.reduction_op = cursor.numbered(&REDUCTIONS)?;
                }
                cursor.list(|cursor| parse_axis(cursor, &mesh))?
            }
            "replicated" => continue,
            _ => (0..mesh.sizes.len() as i64)
                .map(|mesh_axis_index| xla::AxisRefProto { mesh_axis_index, sub_axis_info: None })
                .collect(),
        };
        match part {
            "replicated" => named.replicated_axes = axes,
            "unreduced" => named.unreduced_axes = axes,
            _ => named.manual_axes = axes,
        }
    }
    named.mesh = Some(xla::MeshProto {
        axes: mesh.names.into_iter().zip(mesh.sizes).map(|(name, size)| xla::MeshAxis { name, size }).collect(),
        device_ids: mesh.devices,
        iota_transform: mesh
            .iota
            .map(|(reshape_dims, order)| xla::IotaTransform { reshape_dims, transpose_perm: numbers(&order) }),
    });
    Ok(named)
}

pub fn sharding_text(sharding: &xla::OpSharding) -> Converted<String> {
    if let Some(named) = &sharding.named_sharding {
        return named_text(named);
    }
    let devices = join(&sharding.tile_assignment_devices, ",");
    let tiles = join(&sharding.tile_assignment_dimensions, ",");
    let mut parts = vec![match sharding.r#type {
        TUPLE => sharding.tuple_shardings.iter().map(sharding_text).collect::<Converted<Vec<_>>>()?.join(", "),
        MAXIMAL => format!("maximal device={devices}"),
        TILED if sharding.iota_reshape_dims.is_empty() => format!("devices=[{tiles}]{devices}"),
        TILED => {
            format!("devices=[{tiles}]<={}", iota_text(&sharding.iota_reshape_dims, &sharding.iota_transpose_perm))
        }
        other => numbered(&TYPES, other, "sharding type")?.into(),
    }];
    if sharding.replicate_on_last_tile_dim {
        parts.push("last_tile_dim_replicate".into());
    }
    if !sharding.last_tile_dims.is_empty() {
        let types = sharding.last_tile_dims.iter().map(|&number| numbered(&TYPES, number, "sharding type"));
        parts.push(format!("last_tile_dims={}", set(types.collect::<Converted<Vec<_>>>()?)));
    }
    if sharding.is_shard_group {
        parts.push(format!(
            "{} {}",
            numbered(&GROUPS, sharding.shard_group_type, "shard group type")?,
            sharding.shard_group_id
        ));
    }
    match &metadata_texts(&sharding.metadata)[..] {
        [] => {}
        [only] => parts.push(format!("metadata={only}")),
        several => parts.push(format!("metadata={}", set(several))),
    }
    Ok(format!("{{{}}}", parts.join(" ")))
}

/// `{a, b}`.
fn set(items: impl IntoIterator<Item: Display> + Clone) -> String {
    format!("{{{}}}", join(items, ", "))
}

fn metadata_texts(metadata: &[xla::OpMetadata]) -> Vec<String> {
    metadata.iter().map(|metadata| metadata_text(&metadata.into())).collect()
}

fn iota_text(dims: &[i64], permutation: &[i64]) -> String {
    let mut text = format!("[{}]", join(dims, ","));
    if !permutation.is_sorted() {
        _ = write!(text, "T({})", join(permutation, ","));
    }
    text
}

fn named_text(named: &xla::NamedShardingProto) -> Converted<String> {
    let mesh = required(&named.mesh, "mesh")?;
    // Text has no way to escape these in an axis's name.
    if mesh.axes.iter().any(|axis| axis.name.contains(|c: char| c.is_control() || "'\"()[]{}/".contains(c))) {
        return Err("the name of a mesh's axis has a quote, a bracket, a slash or a control character".into());
    }
    let axis_text = |axis: &xla::AxisRefProto| {
        let name =
            &mesh.axes.get(index(axis.mesh_axis_index)?).ok_or("a sharding names an axis that its mesh lacks")?.name;
        let part = axis.sub_axis_info.map_or(String::new(), |part| format!(":({}){}", part.pre_size, part.size));
        Ok(format!("'{name}'{part}"))
    };
    let axes_text = |axes: &[xla::AxisRefProto], is_closed: bool| -> Converted<String> {
        let open = (!is_closed).then(|| Ok("?".to_owned()));
        Ok(set(axes.iter().map(axis_text).chain(open).collect::<Converted<Vec<_>>>()?))
    };

    let is_maximal = mesh.axes.is_empty() && mesh.device_ids.len() == 1;
    let sizes = mesh.axes.iter().map(|axis| format!("'{}'={}", axis.name, axis.size));
    let mut parts = vec![format!("mesh[{}]", join(sizes, ","))];
    match &mesh.iota_transform {
        _ if is_maximal => parts = vec![format!("maximal_mesh[device_id={}]", mesh.device_ids[0])],
        Some(iota) => parts.push(format!("device_ids=({})", iota_text(&iota.reshape_dims, &iota.transpose_perm))),
        None if mesh.device_ids.is_empty() => {}
        None => parts.push(format!("device_ids=({})", join(&mesh.device_ids, ","))),
    }

    let lists =
        [("replicated", &named.replicated_axes), ("unreduced", &named.unreduced_axes), ("manual", &named.manual_axes)];
    let lists: Vec<_> = lists.into_iter().filter(|(_, axes)| !axes.is_empty()).collect();
    let is_whole = |axes: &[xla::AxisRefProto]| {
        axes.len() == mesh.axes.len() && axes.iter().all(|axis| axis.sub_axis_info.is_none())
    };
    match lists[..] {
        _ if is_maximal => {}
        [] if named.dim_shardings.is_empty() => parts.push("replicated".into()),
        [(name, axes)] if named.dim_shardings.is_empty() && named.reduction_op == 0 && is_whole(axes) => {
            parts.push(name.into())
        }
        _ => {
            let dims = named.dim_shardings.iter().map(|dim| axes_text(&dim.axes, dim.is_closed));
            parts.push(format!("[{}]", dims.collect::<Converted<Vec<_>>>()?.join(", ")));
            for (name, axes) in lists {
                let has_reduction = name == "unreduced" && named.reduction_op != 0;
                let reduction =
                    if has_reduction { numbered(&REDUCTIONS, named.reduction_op, "reduction")? } else { "" };
                parts.push(format!("{name}={reduction}{}", axes_text(axes, true)?));
            }
        }
    }
    if !named.metadata.is_empty() {
        parts.push(format!("metadata={}", set(metadata_texts(&named.metadata))));
    }
    Ok(set(parts))
}
